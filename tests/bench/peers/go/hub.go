package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
)

const tagLength = len("[a2a:12345678]")

var (
	client  = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 256}}
	streams sync.Map // slug -> *sync.Once
	replies sync.Map // tag -> chan string
)

func callHub(method, url string, body []byte) (io.ReadCloser, error) {
	request := must(http.NewRequest(method, url, bytes.NewReader(body)))
	request.Header.Set("Authorization", "Bearer "+settings.HubToken)
	request.Header.Set("Content-Type", "application/json")
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, fmt.Errorf("hub: %s", response.Status)
	}
	return response.Body, nil
}

func readStream(stream io.Reader) {
	for lines := bufio.NewScanner(stream); lines.Scan(); {
		var row struct{ Sender, Msg string }
		data, found := bytes.CutPrefix(lines.Bytes(), []byte("data:"))
		if !found || json.Unmarshal(data, &row) != nil {
			continue
		}
		if cut := len(row.Msg) - tagLength; cut > 0 && strings.HasPrefix(row.Sender, "agent:") {
			if reply, waiting := replies.LoadAndDelete(row.Msg[cut:]); waiting {
				reply.(chan string) <- row.Msg[:cut-1]
			}
		}
	}
}

func fetchReply(slug, text string) (string, error) {
	url := settings.Agents[slug]
	once, _ := streams.LoadOrStore(slug, new(sync.Once))
	once.(*sync.Once).Do(func() { go readStream(must(callHub("GET", url+"/messages/stream", nil))) })
	tag, reply := fmt.Sprintf("[a2a:%08x]", rand.Uint32()), make(chan string, 1)
	replies.Store(tag, reply)
	message := maps.Clone(settings.Envelope)
	message["msg"] = text + "\n\n" + settings.Instruction + " " + tag
	receipt, err := callHub("POST", url+"/message", must(json.Marshal(map[string]any{"structured_message": message})))
	if err != nil {
		return "", err
	}
	io.Copy(io.Discard, receipt)
	receipt.Close()
	return <-reply, nil
}
