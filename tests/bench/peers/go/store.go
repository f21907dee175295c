package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv/taskstore"
	_ "github.com/mattn/go-sqlite3"
)

const schema = `
CREATE TABLE tasks (id TEXT PRIMARY KEY, context_id TEXT, version INTEGER, body BLOB);
CREATE INDEX tasks_by_context ON tasks (context_id);
CREATE TABLE chunks (task_id TEXT, version INTEGER, body BLOB, PRIMARY KEY (task_id, version))`

// The SDK ships no SQL store. This one keeps each task whole, except that an appended chunk is a row of
// its own until the task is next written, so that a chunk costs its own size.
type store struct {
	create, update, addChunk, get, getChunks *sql.Stmt
}

func openStore() *store {
	db := must(sql.Open("sqlite3", settings.Database+"?_journal_mode=WAL&_synchronous="+settings.Synchronous))
	// SQLite has one writer, so more connections would only wait for each other's locks.
	db.SetMaxOpenConns(1)
	must(db.Exec(schema))
	return &store{
		create:    must(db.Prepare("INSERT INTO tasks VALUES (?, ?, 1, ?)")),
		update:    must(db.Prepare("UPDATE tasks SET version = ?1, body = ?2 WHERE id = ?3 AND version < ?1")),
		addChunk:  must(db.Prepare("INSERT OR IGNORE INTO chunks (version, body, task_id) VALUES (?, ?, ?)")),
		get:       must(db.Prepare("SELECT version, body FROM tasks WHERE id = ?")),
		getChunks: must(db.Prepare("SELECT version, body FROM chunks WHERE task_id = ? AND version > ? ORDER BY version")),
	}
}

func (s *store) Create(_ context.Context, task *a2a.Task) (taskstore.TaskVersion, error) {
	_, err := s.create.Exec(task.ID, task.ContextID, must(json.Marshal(task)))
	return 1, err
}

func (s *store) Update(_ context.Context, change *taskstore.UpdateRequest) (taskstore.TaskVersion, error) {
	statement, value := s.update, any(change.Task)
	if event, ok := change.Event.(*a2a.TaskArtifactUpdateEvent); ok && event.Append {
		statement, value = s.addChunk, event.Artifact
	}
	version := change.PrevVersion + 1
	result, err := statement.Exec(version, must(json.Marshal(value)), change.Task.ID)
	if err == nil && must(result.RowsAffected()) == 0 {
		err = taskstore.ErrConcurrentModification
	}
	return version, err
}

func (s *store) Get(_ context.Context, id a2a.TaskID) (*taskstore.StoredTask, error) {
	var body []byte
	stored := &taskstore.StoredTask{}
	if err := s.get.QueryRow(id).Scan(&stored.Version, &body); errors.Is(err, sql.ErrNoRows) {
		return nil, a2a.ErrTaskNotFound
	} else if err := errors.Join(err, json.Unmarshal(body, &stored.Task)); err != nil {
		return nil, err
	}
	rows := must(s.getChunks.Query(id, stored.Version))
	defer rows.Close()
	for rows.Next() {
		var chunk a2a.Artifact
		if err := errors.Join(rows.Scan(&stored.Version, &body), json.Unmarshal(body, &chunk)); err != nil {
			return nil, err
		}
		for _, artifact := range stored.Task.Artifacts {
			if artifact.ID == chunk.ID {
				artifact.Parts = append(artifact.Parts, chunk.Parts...)
			}
		}
	}
	return stored, rows.Err()
}

func (s *store) List(context.Context, *a2a.ListTasksRequest) (*a2a.ListTasksResponse, error) {
	return nil, a2a.ErrUnsupportedOperation
}
