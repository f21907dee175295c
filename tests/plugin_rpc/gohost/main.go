// Command gohost simulates a Scion Hub's plugin manager on the real go-plugin library.
// It reads one JSON command per line from stdin and writes one JSON response line for each.
package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	plugin "github.com/hashicorp/go-plugin"
)

type command struct {
	Op, Link string

	Address, Protocol                string
	Argv, Env                        []string
	AutoMTLS                         bool
	CAFile, CertFile, KeyFile, Token string
	RefuseCallbacks                  int

	Config         map[string]string
	Topic, Pattern string
	Method         string
	Message        *StructuredMessage
	Count, Workers int
}

// broker is one plugin, over either protocol.
type broker interface {
	Configure(map[string]string) error
	Publish(string, *StructuredMessage) error
	Subscribe(string) error
	GetInfo() (PluginInfo, error)
	HealthCheck() (HealthStatus, error)
	Call(method string) error
}

type link struct {
	broker
	client    *plugin.Client
	protocol  plugin.ClientProtocol
	process   *exec.Cmd
	callbacks *callbacks
}

var links = map[string]*link{}

func connectPlugin(c command) (*link, error) {
	if c.Op == "dial" && c.Protocol == "grpc" {
		b, err := dialGRPC(c)
		return &link{broker: b}, err
	}
	l := &link{callbacks: &callbacks{remainingRejections: c.RefuseCallbacks, patterns: map[string]bool{}}}
	config := &plugin.ClientConfig{
		HandshakeConfig: plugin.HandshakeConfig{
			ProtocolVersion: 1, MagicCookieKey: "SCION_PLUGIN", MagicCookieValue: "scion-plugin-v1",
		},
		Plugins:  plugin.PluginSet{"broker": &brokerPlugin{l.callbacks}},
		Logger:   hclog.NewNullLogger(),
		Stderr:   os.Stderr,
		AutoMTLS: c.AutoMTLS,
	}
	if c.Protocol == "grpc" {
		config.AllowedProtocols = []plugin.Protocol{plugin.ProtocolGRPC}
	}
	if c.Op == "dial" {
		address, err := net.ResolveTCPAddr("tcp", c.Address)
		if err != nil {
			return nil, err
		}
		config.Reattach = &plugin.ReattachConfig{
			Protocol: plugin.ProtocolNetRPC, ProtocolVersion: 1, Addr: address, Pid: os.Getpid(), Test: true,
		}
	} else {
		l.process = exec.Command(c.Argv[0], c.Argv[1:]...)
		l.process.Env = append(os.Environ(), c.Env...)
		config.Cmd, config.SkipHostEnv = l.process, true
	}
	l.client = plugin.NewClient(config)
	var err error
	if l.protocol, err = l.client.Client(); err != nil {
		return nil, err
	}
	dispensed, err := l.protocol.Dispense("broker")
	if err != nil {
		return nil, err
	}
	l.broker = dispensed.(broker)
	return l, nil
}

// publishMessages sends Count copies from each of Workers goroutines, and returns the seconds taken.
func publishMessages(l *link, c command) (float64, error) {
	var group sync.WaitGroup
	failures := make(chan error, max(c.Workers, 1))
	start := time.Now()
	for range max(c.Workers, 1) {
		group.Add(1)
		go func() {
			defer group.Done()
			for range max(c.Count, 1) {
				if err := l.Publish(c.Topic, c.Message); err != nil {
					failures <- err
					return
				}
			}
		}()
	}
	group.Wait()
	close(failures)
	return time.Since(start).Seconds(), <-failures
}

func runCommand(c command) (any, error) {
	if c.Op == "dial" || c.Op == "launch" {
		l, err := connectPlugin(c)
		if err != nil {
			return nil, err
		}
		links[c.Link] = l
		if l.process != nil {
			return l.process.Process.Pid, nil
		}
		return nil, nil
	}
	l := links[c.Link]
	if l == nil {
		return nil, fmt.Errorf("no link named %q", c.Link)
	}
	switch c.Op {
	case "configure":
		return nil, l.Configure(c.Config)
	case "publish":
		return publishMessages(l, c)
	case "subscribe":
		return nil, l.Subscribe(c.Pattern)
	case "info":
		return l.GetInfo()
	case "health":
		return l.HealthCheck()
	case "call":
		return nil, l.Call(c.Method)
	case "subscriptions":
		return l.callbacks.listPatterns(), nil
	case "ping":
		return nil, l.protocol.Ping()
	case "quit":
		return nil, l.protocol.Close()
	case "kill":
		l.client.Kill()
		return l.process.ProcessState.ExitCode(), nil
	}
	return nil, fmt.Errorf("no command named %q", c.Op)
}

func main() {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	in.DisallowUnknownFields()
	for in.More() {
		var c command
		var result any
		err := in.Decode(&c)
		if err == nil {
			result, err = runCommand(c)
		}
		if err != nil {
			out.Encode(map[string]any{"error": strings.TrimSpace(err.Error())})
		} else {
			out.Encode(map[string]any{"result": result})
		}
	}
	for _, l := range links {
		if l.process != nil {
			l.client.Kill()
		}
	}
}
