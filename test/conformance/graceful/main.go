// Graceful answers one HTTP request on each connection to port 8080. At SIGTERM it stops listening at once, finishes
// the requests that it has accepted, and exits. agnhost would drop those, and so may [http.Server.Shutdown].
package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"os/signal"
	"sync"
	"syscall"
	"time"
)

const timeout = 5 * time.Second

func main() {
	listener, err := net.Listen("tcp", ":8080")
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, func() { listener.Close() })

	var open sync.WaitGroup
	defer open.Wait()
	for {
		conn, err := listener.Accept()
		if err != nil {
			log.Print(err)
			return
		}
		open.Go(func() {
			defer conn.Close()
			// A readiness probe hangs up without a request.
			if err := answer(conn); err != nil && !errors.Is(err, io.EOF) {
				log.Print(err)
			}
		})
	}
}

func answer(conn net.Conn) error {
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if _, err := http.ReadRequest(bufio.NewReader(conn)); err != nil {
		return err
	}
	_, err := io.WriteString(conn, "HTTP/1.0 204 No Content\r\n\r\n")
	return err
}
