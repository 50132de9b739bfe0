// Probe sends requests to agnhost's netexec servers until SIGTERM, or for at most 15 minutes: on new TCP connections,
// on a held one, and on new UDP flows. A URL is a health check, which must give 200 within a second.
// It prints each failure and the totals, and exits with 1 if any request failed.
//
//	probe HOST:PORT|URL...
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	interval    = 100 * time.Millisecond
	timeout     = 5 * time.Second
	maxDuration = 15 * time.Minute
)

type kind struct {
	name, network string
	hold          bool
	ask           func(net.Conn) error
}

var kinds = []kind{
	{name: "new TCP", network: "tcp", ask: askHTTP},
	{name: "held TCP", network: "tcp", ask: askHTTP, hold: true},
	{name: "new UDP", network: "udp", ask: askUDP},
}

func main() {
	log.SetFlags(log.Lmicroseconds)
	sent, failed := run(os.Args[1:])
	fmt.Printf("%d requests, %d failed\n", sent, failed)
	if sent == 0 || failed > 0 {
		os.Exit(1)
	}
}

func run(addresses []string) (int64, int64) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, maxDuration)
	defer cancel()

	var sent, failed atomic.Int64
	var clients sync.WaitGroup
	for _, address := range addresses {
		for name, request := range requestsFor(address) {
			clients.Go(func() {
				for ctx.Err() == nil {
					sent.Add(1)
					if err := request(); err != nil {
						failed.Add(1)
						log.Printf("%s to %s: %v", name, address, err)
					}
					time.Sleep(interval)
				}
			})
		}
	}
	clients.Wait()
	return sent.Load(), failed.Load()
}

// requestsFor returns the ways to ask an address, by name.
func requestsFor(address string) map[string]func() error {
	if strings.HasPrefix(address, "http://") {
		return map[string]func() error{"health check": func() error { return checkHealth(address) }}
	}
	requests := map[string]func() error{}
	for _, kind := range kinds {
		requests[kind.name] = (&client{kind: kind, address: address}).request
	}
	return requests
}

func checkHealth(url string) error {
	prober := http.Client{Timeout: time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := prober.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	return nil
}

type client struct {
	kind
	address string
	conn    net.Conn
}

func (c *client) request() error {
	if c.conn == nil {
		conn, err := net.DialTimeout(c.network, c.address, timeout)
		if err != nil {
			return err
		}
		c.conn = conn
	}
	err := errors.Join(c.conn.SetDeadline(time.Now().Add(timeout)), c.ask(c.conn))
	if err != nil || !c.hold {
		c.conn.Close()
		c.conn = nil
	}
	return err
}

func askUDP(conn net.Conn) error {
	if _, err := io.WriteString(conn, "hostname"); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, 256))
	return err
}

func askHTTP(conn net.Conn) error {
	if _, err := io.WriteString(conn, "GET /hostname HTTP/1.1\r\nHost: probe\r\n\r\n"); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.Copy(io.Discard, response.Body)
	return err
}
