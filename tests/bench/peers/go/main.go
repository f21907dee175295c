// The peer on the official Go SDK: net/http, and a task store on the C SQLite library.
package main

import (
	"context"
	"crypto/subtle"
	"encoding/json"
	"fmt"
	"iter"
	"log"
	"log/slog"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"
)

var settings struct {
	Port        int
	APIKey      string `json:"api_key"`
	HubToken    string `json:"hub_token"`
	Database    string
	Synchronous string
	Instruction string
	Agents      map[string]string
	Envelope    map[string]string
}

var (
	released = make(chan struct{})
	release  = sync.OnceFunc(func() { close(released) })
)

func execute(ctx context.Context, task *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
	return func(yield func(a2a.Event, error) bool) {
		setStatus := func(state a2a.TaskState) bool {
			return yield(a2a.NewStatusUpdateEvent(task, state, nil), nil)
		}
		output := func(text string, appended bool) bool {
			event := a2a.NewArtifactUpdateEvent(task, "answer", a2a.NewTextPart(text))
			event.Append = appended
			return yield(event, nil)
		}
		if !yield(a2a.NewSubmittedTask(task, task.Message), nil) || !setStatus(a2a.TaskStateWorking) {
			return
		}
		slug, _ := task.ServiceParams.Get("X-Agent")
		text := task.Message.Parts[0].Text()
		var open bool
		if slug[0] == "scripted" {
			open = runScript(text, output)
		} else if reply, err := fetchReply(slug[0], text); err != nil {
			yield(nil, err)
		} else {
			open = output(reply, false)
		}
		if open {
			setStatus(a2a.TaskStateCompleted)
		}
	}
}

func runScript(text string, output func(string, bool) bool) bool {
	word, rest, _ := strings.Cut(text, " ")
	if word == "release" {
		release()
	}
	if word == "held" {
		<-released
	}
	if word != "chunks" && word != "held" {
		return output(fmt.Sprintf("length %d", len(text)), false)
	}
	count, _ := strconv.Atoi(rest)
	for index := range count {
		if !output(fmt.Sprintf("chunk %d ", index), index > 0) {
			return false
		}
	}
	return true
}

func requireAPIKey(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if subtle.ConstantTimeCompare([]byte(r.Header.Get("X-API-Key")), []byte(settings.APIKey)) != 1 {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		r.Header.Set("X-Agent", r.PathValue("slug"))
		next.ServeHTTP(w, r)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	if err := json.Unmarshal(must(os.ReadFile(os.Args[1])), &settings); err != nil {
		log.Fatal(err)
	}
	slog.SetLogLoggerLevel(slog.LevelWarn)
	handler := a2asrv.NewHandler(a2asrv.AgentExecutorFunc(execute), a2asrv.WithTaskStore(openStore()))
	http.Handle("/projects/bench/agents/{slug}/jsonrpc", requireAPIKey(a2asrv.NewJSONRPCHandler(handler)))
	log.Fatal(http.ListenAndServe(fmt.Sprintf("127.0.0.1:%d", settings.Port), nil))
}
