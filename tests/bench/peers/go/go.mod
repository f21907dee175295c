module benchpeer

go 1.27.0

require (
	github.com/a2aproject/a2a-go/v2 v2.8.0
	github.com/mattn/go-sqlite3 v1.14.58
)

require (
	github.com/google/uuid v1.6.0 // indirect
	golang.org/x/mod v0.44.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
)
