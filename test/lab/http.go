package lab

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// Response is an HTTP response, read to its end.
type Response struct {
	Status int
	Header http.Header
	Body   string
}

// DialContext is net.Dialer's, from the host. The address must be numeric.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = h.NS.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Get makes an HTTP request from the host, on a new connection.
func (h *Host) Get(url string) (Response, error) {
	client := http.Client{Timeout: Patience / 3, Transport: &http.Transport{DialContext: h.DialContext, DisableKeepAlives: true}}
	resp, err := client.Get(url)
	if err != nil {
		return Response{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return Response{Status: resp.StatusCode, Header: resp.Header, Body: string(body)}, err
}

// WantStatus returns an error unless url answers with status.
func (h *Host) WantStatus(url string, status int) error {
	resp, err := h.Get(url)
	if err == nil && resp.Status != status {
		return fmt.Errorf("%s: status %d, want %d: %s", url, resp.Status, status, resp.Body)
	}
	return err
}

// Metrics maps each series, written as in the text format, to its value.
type Metrics map[string]float64

// Scrape reads Prometheus metrics from url.
func (h *Host) Scrape(url string) (Metrics, error) {
	resp, err := h.Get(url)
	if err != nil {
		return nil, err
	}
	if resp.Status != http.StatusOK {
		return nil, fmt.Errorf("%s: status %d: %s", url, resp.Status, resp.Body)
	}
	m := Metrics{}
	for line := range strings.Lines(resp.Body) {
		if i := strings.LastIndexByte(line, ' '); i > 0 && line[0] != '#' {
			if m[line[:i]], err = strconv.ParseFloat(strings.TrimSpace(line[i:]), 64); err != nil {
				return nil, fmt.Errorf("%s: %w", url, err)
			}
		}
	}
	return m, nil
}

// Select returns the series of a metric that have all the labels, each written as `key="value"`.
func (m Metrics) Select(name string, labels ...string) Metrics {
	selected := Metrics{}
	for series, value := range m {
		metric, rest, _ := strings.Cut(series, "{")
		missing := func(label string) bool { return !strings.Contains(","+rest, ","+label) }
		if metric == name && !slices.ContainsFunc(labels, missing) {
			selected[series] = value
		}
	}
	return selected
}

// Sum adds up what Select returns.
func (m Metrics) Sum(name string, labels ...string) (sum float64) {
	for _, value := range m.Select(name, labels...) {
		sum += value
	}
	return sum
}
