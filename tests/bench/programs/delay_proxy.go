// A TCP proxy that delays each direction by half of a round trip, without limiting throughput.
// Arguments: the listen address, the target address, and the round trip as a Go duration.
package main

import (
	"bytes"
	"log"
	"net"
	"os"
	"time"
)

type chunk struct {
	data  []byte
	dueAt time.Time
}

func forwardData(source, destination net.Conn, delay time.Duration) {
	chunks := make(chan chunk, 1024)
	go func() {
		defer destination.Close()
		for next := range chunks {
			time.Sleep(time.Until(next.dueAt))
			if _, err := destination.Write(next.data); err != nil {
				source.Close()
			}
		}
	}()
	defer close(chunks)
	buffer := make([]byte, 64*1024)
	for {
		size, err := source.Read(buffer)
		if err != nil {
			return
		}
		chunks <- chunk{bytes.Clone(buffer[:size]), time.Now().Add(delay)}
	}
}

func main() {
	roundTrip, err := time.ParseDuration(os.Args[3])
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	for {
		client, err := listener.Accept()
		if err != nil {
			log.Fatal(err)
		}
		server, err := net.Dial("tcp", os.Args[2])
		if err != nil {
			log.Fatal(err)
		}
		go forwardData(client, server, roundTrip/2)
		go forwardData(server, client, roundTrip/2)
	}
}
