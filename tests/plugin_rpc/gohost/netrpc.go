package main

import (
	"errors"
	"maps"
	"net/rpc"
	"slices"
	"sync"
	"time"

	plugin "github.com/hashicorp/go-plugin"
)

type Conversation struct{ Surface, ExternalRef, ParentRef, DisplayName string }

type AttachmentDelivery struct {
	Name string
	Size int64
}

// StructuredMessage has the fields of every Hub generation, and some that a plugin must skip.
type StructuredMessage struct {
	Version                                                         int
	Timestamp, Sender, SenderID, Recipient, RecipientID, Recipients string
	Msg, Type                                                       string
	Plain, Raw, Urgent, Broadcasted, ObserverOnly                   bool
	Status                                                          string
	Attachments                                                     []string
	Metadata                                                        map[string]string
	Channel, ThreadID, Visibility, ConversationID                   string
	Conversation                                                    *Conversation
	PersistCreatedAt                                                time.Time
	AttachmentDeliveries                                            []AttachmentDelivery
	Event                                                           []byte
	DeliveryText                                                    string
}

type PluginInfo struct {
	Name, Version, MinScionVersion, ChannelID string
	Capabilities                              []string
}

type HealthStatus struct {
	Status, Message string
	Details         map[string]string
}

type PatternArgs struct{ Pattern string }

// callbacks is the host's side of the stream that the plugin opens.
type callbacks struct {
	sync.Mutex
	plugin              *rpc.Client
	remainingRejections int
	patterns            map[string]bool
}

// RequestSubscription calls back into the plugin before it returns, as a Hub does.
func (c *callbacks) RequestSubscription(args PatternArgs, _ *struct{}) error {
	c.Lock()
	defer c.Unlock()
	if c.remainingRejections > 0 {
		c.remainingRejections--
		return errors.New("host callbacks not yet available")
	}
	c.patterns[args.Pattern] = true
	return c.plugin.Call("Plugin.Subscribe", args, &struct{}{})
}

func (c *callbacks) CancelSubscription(args PatternArgs, _ *struct{}) error {
	c.Lock()
	defer c.Unlock()
	delete(c.patterns, args.Pattern)
	return c.plugin.Call("Plugin.Unsubscribe", args, &struct{}{})
}

func (c *callbacks) listPatterns() []string {
	c.Lock()
	defer c.Unlock()
	return append([]string{}, slices.Sorted(maps.Keys(c.patterns))...)
}

type brokerPlugin struct{ callbacks *callbacks }

func (*brokerPlugin) Server(*plugin.MuxBroker) (any, error) { return nil, errors.ErrUnsupported }

func (p *brokerPlugin) Client(mux *plugin.MuxBroker, client *rpc.Client) (any, error) {
	p.callbacks.plugin = client
	go mux.AcceptAndServe(1, p.callbacks)
	return rpcBroker{client}, nil
}

type rpcBroker struct{ client *rpc.Client }

func (b rpcBroker) Configure(config map[string]string) error {
	args := struct{ Config map[string]string }{map[string]string{"_host_callbacks": "true"}}
	maps.Copy(args.Config, config)
	return b.client.Call("Plugin.Configure", args, &struct{}{})
}

func (b rpcBroker) Publish(topic string, message *StructuredMessage) error {
	args := struct {
		Topic string
		Msg   *StructuredMessage
	}{topic, message}
	return b.client.Call("Plugin.Publish", args, &struct{}{})
}

func (b rpcBroker) Subscribe(pattern string) error {
	return b.client.Call("Plugin.Subscribe", PatternArgs{pattern}, &struct{}{})
}

func (b rpcBroker) GetInfo() (PluginInfo, error) {
	var reply struct{ Info PluginInfo }
	err := b.client.Call("Plugin.GetInfo", struct{}{}, &reply)
	return reply.Info, err
}

func (b rpcBroker) HealthCheck() (HealthStatus, error) {
	var reply struct{ Status HealthStatus }
	err := b.client.Call("Plugin.HealthCheck", struct{}{}, &reply)
	return reply.Status, err
}

func (b rpcBroker) Call(method string) error {
	return b.client.Call("Plugin."+method, struct{}{}, &struct{}{})
}
