package main

// Messages are encoded by field number, independently of proto/, so that tests detect errors in those files.

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"os"
	"time"

	plugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"
)

type wireMessage []byte

func (p wireMessage) appendString(field protowire.Number, value string) wireMessage {
	return protowire.AppendString(protowire.AppendTag(p, field, protowire.BytesType), value)
}

func (p wireMessage) appendVarint(field protowire.Number, value uint64) wireMessage {
	return protowire.AppendVarint(protowire.AppendTag(p, field, protowire.VarintType), value)
}

func (p wireMessage) appendMap(field protowire.Number, values map[string]string) wireMessage {
	for key, value := range values {
		p = p.appendString(field, string(wireMessage{}.appendString(1, key).appendString(2, value)))
	}
	return p
}

// getStrings returns each value of a field, in a message whose fields are all length-delimited.
func (p wireMessage) getStrings(field protowire.Number) (values []string) {
	for len(p) > 0 {
		number, _, tagSize := protowire.ConsumeTag(p)
		value, size := protowire.ConsumeString(p[tagSize:])
		if number == field {
			values = append(values, value)
		}
		p = p[tagSize+size:]
	}
	return values
}

func (p wireMessage) getString(field protowire.Number) string {
	return append(p.getStrings(field), "")[0]
}

func encodeMessage(m *StructuredMessage) wireMessage {
	p := wireMessage{}.appendVarint(1, uint64(m.Version)).appendMap(17, m.Metadata)
	for field, value := range map[protowire.Number]string{
		2: m.Timestamp, 3: m.Sender, 4: m.SenderID, 5: m.Recipient, 6: m.RecipientID, 7: m.Recipients,
		8: m.Msg, 9: m.Type, 15: m.Status, 18: m.Channel, 19: m.ThreadID, 20: m.Visibility,
		21: m.ConversationID, 22: m.DeliveryText,
	} {
		p = p.appendString(field, value)
	}
	for field, value := range map[protowire.Number]bool{
		10: m.Plain, 11: m.Raw, 12: m.Urgent, 13: m.Broadcasted, 14: m.ObserverOnly,
	} {
		p = p.appendVarint(field, protowire.EncodeBool(value))
	}
	for _, attachment := range m.Attachments {
		p = p.appendString(16, attachment)
	}
	if c := m.Conversation; c != nil {
		p = p.appendString(23, string(wireMessage{}.appendString(1, c.Surface).appendString(2, c.ExternalRef).appendString(3, c.ParentRef).appendString(4, c.DisplayName)))
	}
	return p
}

type grpcBroker struct {
	conn  *grpc.ClientConn
	token string
}

func dialGRPC(c command) (broker, error) {
	transport := insecure.NewCredentials()
	if c.CAFile != "" {
		authority, err := os.ReadFile(c.CAFile)
		if err != nil {
			return nil, err
		}
		config := &tls.Config{RootCAs: x509.NewCertPool()}
		config.RootCAs.AppendCertsFromPEM(authority)
		if c.CertFile != "" {
			certificate, err := tls.LoadX509KeyPair(c.CertFile, c.KeyFile)
			if err != nil {
				return nil, err
			}
			config.Certificates = []tls.Certificate{certificate}
		}
		transport = credentials.NewTLS(config)
	}
	conn, err := grpc.NewClient("passthrough:///"+c.Address, grpc.WithTransportCredentials(transport), grpc.WithNoProxy())
	return grpcBroker{conn, c.Token}, err
}

func (*brokerPlugin) GRPCServer(*plugin.GRPCBroker, *grpc.Server) error { return errors.ErrUnsupported }

func (*brokerPlugin) GRPCClient(_ context.Context, _ *plugin.GRPCBroker, conn *grpc.ClientConn) (any, error) {
	return grpcBroker{conn: conn}, nil
}

func (b grpcBroker) invokeMethod(method string, request wireMessage) (wireMessage, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if b.token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+b.token)
	}
	var in, out emptypb.Empty
	in.ProtoReflect().SetUnknown([]byte(request))
	err := b.conn.Invoke(ctx, "/scion.broker.v1.BrokerService/"+method, &in, &out)
	return wireMessage(out.ProtoReflect().GetUnknown()), err
}

func (b grpcBroker) sendRequest(method string, request wireMessage) error {
	_, err := b.invokeMethod(method, request)
	return err
}

func (b grpcBroker) Configure(config map[string]string) error {
	return b.sendRequest("Configure", wireMessage{}.appendMap(1, config))
}

func (b grpcBroker) Publish(topic string, message *StructuredMessage) error {
	request := wireMessage{}.appendString(1, topic)
	if message != nil {
		request = request.appendString(2, string(encodeMessage(message)))
	}
	return b.sendRequest("Publish", request)
}

func (b grpcBroker) Subscribe(pattern string) error {
	return b.sendRequest("Subscribe", wireMessage{}.appendString(1, pattern))
}

func (b grpcBroker) GetInfo() (PluginInfo, error) {
	p, err := b.invokeMethod("GetInfo", nil)
	return PluginInfo{p.getString(1), p.getString(2), p.getString(3), p.getString(4), p.getStrings(5)}, err
}

func (b grpcBroker) HealthCheck() (HealthStatus, error) {
	p, err := b.invokeMethod("HealthCheck", nil)
	details := map[string]string{}
	for _, entry := range p.getStrings(3) {
		details[wireMessage(entry).getString(1)] = wireMessage(entry).getString(2)
	}
	return HealthStatus{p.getString(1), p.getString(2), details}, err
}

func (b grpcBroker) Call(method string) error { return b.sendRequest(method, nil) }
