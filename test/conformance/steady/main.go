// Steady makes 100 HTTP requests a second, each on a new connection, until its standard input ends or for at most
// 15 minutes. A slow answer delays no other request. It logs each failure, and then prints how many
// connections it made, how many nobody accepted, and how many broke later.
//
//	steady HOST:PORT
package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	interval    = 10 * time.Millisecond
	timeout     = 5 * time.Second
	maxDuration = 15 * time.Minute
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: steady HOST:PORT")
	}
	log.SetFlags(log.Lmicroseconds)
	ctx, cancel := context.WithTimeout(context.Background(), maxDuration)
	defer cancel()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // an error ends it too
		cancel()
	}()

	var unaccepted, broken atomic.Int64
	var requests sync.WaitGroup
	made, began := 0, time.Now()
	for ; ctx.Err() == nil; made++ {
		// A ticker would skip the requests that a busy machine makes late.
		time.Sleep(time.Until(began.Add(time.Duration(made) * interval)))
		requests.Go(func() {
			conn, err := net.DialTimeout("tcp", os.Args[1], timeout)
			if err != nil {
				unaccepted.Add(1)
				log.Print(err)
				return
			}
			defer conn.Close()
			if err := ask(conn); err != nil {
				broken.Add(1)
				log.Print(err)
			}
		})
	}
	requests.Wait()
	fmt.Println(made, unaccepted.Load(), broken.Load())
}

func ask(conn net.Conn) error {
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if _, err := io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"); err != nil {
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
