package healthcheck

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

var web, api = model.Name{Namespace: "shop", Name: "web"}, model.Name{Namespace: "shop", Name: "api"}

type counts = model.PerFamily[int32]

func v4(port uint16, n int32) model.HealthCheck {
	return model.HealthCheck{Port: port, Families: model.PerFamily[bool]{true, false}, LocalReady: counts{n, 0}}
}

func v6(port uint16, n int32) model.HealthCheck {
	return model.HealthCheck{Port: port, Families: model.PerFamily[bool]{false, true}, LocalReady: counts{0, n}}
}

func both(port uint16, n4, n6 int32) model.HealthCheck {
	return model.HealthCheck{Port: port, Families: model.PerFamily[bool]{true, true}, LocalReady: counts{n4, n6}}
}

func addresses(texts ...string) (addrs model.PerFamily[[]netip.Addr]) {
	for _, text := range texts {
		addr := netip.MustParseAddr(text)
		addrs[model.FamilyOf(addr)] = append(addrs[model.FamilyOf(addr)], addr)
	}
	return addrs
}

// newServices listens everywhere, and expects every bind to work.
func newServices(t *testing.T) *Services {
	s := NewServices(newNode(), func(service model.Name, err error) { t.Errorf("%s: %v", service, err) })
	s.SetAddresses(addresses("0.0.0.0", "::"))
	t.Cleanup(s.Close)
	return s
}

func wantAnswer(t *testing.T, addr string, status int, service model.Name, endpoints int) lab.Response {
	t.Helper()
	resp, err := get("http://" + addr + "/any/path")
	var body serviceAnswer
	if err := errors.Join(err, json.Unmarshal([]byte(resp.Body), &body)); err != nil {
		t.Fatal(err)
	}
	if resp.Status != status || model.Name(body.Service) != service || body.LocalEndpoints != endpoints ||
		resp.Header.Get("X-Load-Balancing-Endpoint-Weight") != strconv.Itoa(endpoints) {
		t.Errorf("%s: %+v, want %d for %d endpoints of %s", addr, resp, status, endpoints, service)
	}
	wantJSONHeaders(t, resp.Header)
	return resp
}

func TestAServiceIsHealthyWithLocalEndpoints(t *testing.T) {
	s := newServices(t)
	s.Set(web, both(30000, 0, 0))
	wantAnswer(t, "127.0.0.1:30000", 503, web, 0)

	s.Set(web, both(30000, 2, 2))
	const want = `{"service":{"namespace":"shop","name":"web"},"localEndpoints":2,"serviceProxyHealthy":true}` + "\n"
	for _, addr := range []string{"127.0.0.1:30000", "[::1]:30000"} {
		if got := wantAnswer(t, addr, 200, web, 2).Body; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestAStuckProxyFailsEveryService(t *testing.T) {
	s := newServices(t)
	s.node.timeout = 0
	s.node.SyncBegan()
	s.Set(web, v4(30000, 1))
	if body := wantAnswer(t, "127.0.0.1:30000", 503, web, 1).Body; !strings.Contains(body, `"serviceProxyHealthy":false`) {
		t.Errorf("got %s", body)
	}
}

func TestEachFamilyHasItsOwnCount(t *testing.T) {
	s := newServices(t)
	s.Set(web, both(30002, 2, 0))
	wantAnswer(t, "127.0.0.1:30002", 200, web, 2)
	wantAnswer(t, "[::1]:30002", 503, web, 0)
}

func TestASingleStackServiceAnswersInBothFamilies(t *testing.T) {
	s := newServices(t)
	for _, check := range []model.HealthCheck{v4(30000, 2), v6(30000, 2)} {
		s.Set(web, check)
		wantAnswer(t, "127.0.0.1:30000", 200, web, 2)
		wantAnswer(t, "[::1]:30000", 200, web, 2)
	}
	s.SetAddresses(addresses("0.0.0.0")) // the Service's own family has no NodePorts
	wantClosed(t, "127.0.0.1:30000")
}

func TestListenersFollowTheService(t *testing.T) {
	s := newServices(t)
	s.SetAddresses(addresses("0.0.0.0", "::1"))
	s.Set(web, v6(30000, 1))
	wantAnswer(t, "[::1]:30000", 200, web, 1)
	wantAnswer(t, "127.0.0.1:30000", 200, web, 1)

	s.Set(web, v4(30001, 1))
	wantAnswer(t, "127.0.0.1:30001", 200, web, 1)
	wantClosed(t, "[::1]:30000")
	wantAnswer(t, "[::1]:30001", 200, web, 1)

	s.Set(web, v4(0, 1))
	wantClosed(t, "127.0.0.1:30001")
	if len(s.ports)+len(s.numbers) != 0 {
		t.Errorf("left over: %v, %v", s.ports, s.numbers)
	}
}

func TestListenersFollowTheAddresses(t *testing.T) {
	s := newServices(t)
	s.Set(web, both(30000, 1, 1))
	s.SetAddresses(addresses("127.0.0.2", "fe80::1"))
	wantAnswer(t, "127.0.0.2:30000", 200, web, 1)
	wantClosed(t, "127.0.0.1:30000")
	wantClosed(t, "[::1]:30000")

	s.SetAddresses(addresses("127.0.0.2", "0.0.0.0"))
	wantAnswer(t, "127.0.0.1:30000", 200, web, 1)
}

func TestPortsChangeHands(t *testing.T) {
	s := newServices(t)
	s.Set(web, v4(30000, 1))
	s.Set(api, v4(30001, 2))
	s.Set(web, v4(30001, 1)) // both claim it for a moment
	s.Set(api, v4(30000, 2))
	wantAnswer(t, "127.0.0.1:30000", 200, api, 2)
	wantAnswer(t, "127.0.0.1:30001", 200, web, 1)
}

func TestAProberLosesItsConnectionWithTheService(t *testing.T) {
	s := newServices(t)
	s.Set(web, v4(30000, 1))
	conn, err := net.Dial("tcp", "127.0.0.1:30000")
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_, err = io.WriteString(conn, "HEAD / HTTP/1.1\r\nHost: node\r\n\r\n")
	if err := errors.Join(err, conn.SetDeadline(time.Now().Add(lab.Patience))); err != nil {
		t.Fatal(err)
	}
	reader := bufio.NewReader(conn)
	if line, err := reader.ReadString('\n'); !strings.Contains(line, http.StatusText(http.StatusOK)) {
		t.Fatalf("got %q, %v", line, err)
	}
	s.Set(web, model.HealthCheck{})
	if _, err := io.ReadAll(reader); err != nil {
		t.Errorf("the connection did not end: %v", err)
	}
}

func TestNamesStayText(t *testing.T) {
	s := newServices(t)
	odd := model.Name{Namespace: `","localEndpoints":9,"x":"`, Name: "<script>\r\n%s\x1b\\"}
	s.Set(odd, v4(30000, 1))
	if body := wantAnswer(t, "127.0.0.1:30000", 200, odd, 1).Body; strings.ContainsAny(body, "<\r\x1b") {
		t.Errorf("got %q", body)
	}
}

// withFailures returns servers on 127.0.0.1, and the Services that they report.
func withFailures(t *testing.T) (*Services, chan model.Name) {
	failures := make(chan model.Name, 100)
	s := NewServices(newNode(), func(service model.Name, err error) {
		if !errors.Is(err, syscall.EADDRINUSE) {
			t.Errorf("%s: %v", service, err)
		}
		failures <- service
	})
	s.SetAddresses(addresses("127.0.0.1"))
	t.Cleanup(s.Close)
	return s, failures
}

func TestATakenPortIsBoundWithNoFurtherChange(t *testing.T) {
	holder := lab.Listen(t, "127.0.0.1:30000")
	s, failures := withFailures(t)
	s.Set(web, v4(30000, 1))
	s.Set(api, v4(30001, 1))
	wantAnswer(t, "127.0.0.1:30001", 200, api, 1)
	if got := <-failures; got != web {
		t.Errorf("reported %s, want %s", got, web)
	}
	holder.Close()
	awaitOK(t, "http://127.0.0.1:30000")
}

func TestATakenPortIsReportedOnceToEachService(t *testing.T) {
	lab.Listen(t, "127.0.0.1:30000")
	synctest.Test(t, func(t *testing.T) {
		s, failures := withFailures(t)
		s.Set(web, v4(30000, 1))
		time.Sleep(time.Minute)
		s.Set(api, v4(30000, 1))
		s.Set(web, model.HealthCheck{})
		time.Sleep(time.Minute)
		if len(failures) != 2 || <-failures != web || <-failures != api {
			t.Errorf("want one report for %s, then one for %s", web, api)
		}
	})
}
