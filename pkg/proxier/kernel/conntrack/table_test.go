package conntrack

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// newTable gives an empty table. Port 1 is translated to 2, requests to port 3
// are dropped, and so are the replies of port 4.
func newTable(t testing.TB) *Table {
	nft := exec.Command("nft", "-f", "-")
	nft.Stdin = strings.NewReader(`flush ruleset
		table inet t {
			chain services { type nat hook output priority -100; meta l4proto { tcp, udp } th dport 1 redirect to :2; }
			chain arrivals { type filter hook input priority 0; th dport 3 drop; th sport 4 drop; }
		}`)
	if out, err := nft.CombinedOutput(); err != nil {
		t.Fatalf("nft: %v\n%s", err, out)
	}
	lab.Must(t, netlink.ConntrackTableFlush(netlink.ConntrackTable))
	table := &Table{}
	t.Cleanup(table.Close)
	return table
}

func send(t testing.TB, to string) netip.AddrPort {
	conn, err := net.Dial("udp", to)
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = conn.Write(nil)
	lab.Must(t, err)
	return conn.LocalAddr().(*net.UDPAddr).AddrPort()
}

// attempt sends a SYN, and does not wait.
func attempt(t testing.TB, port int) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	lab.Must(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	if err := unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port}); !errors.Is(err, unix.EINPROGRESS) {
		t.Fatal(err)
	}
}

func dump(t testing.TB, table *Table, filter Filter) (flows []Flow) {
	lab.Must(t, table.Dump(filter, func(f Flow) error {
		flows = append(flows, f.Clone())
		return nil
	}))
	return flows
}

func TestDumpFiltersAndDecodes(t *testing.T) {
	table := newTable(t)
	attempt(t, 3)
	for family, host := range []string{"127.0.0.1", "[::1]"} {
		client := send(t, host+":1")
		got := dump(t, table, Filter{Family: model.Family(family), Protocol: model.UDP})
		if len(got) != 1 {
			t.Fatalf("got %+v, want only the flow of this family and protocol", got)
		}
		f := got[0]
		if f.Source != client || f.ReplyTo != client || f.Destination.String() != host+":1" ||
			f.Target.String() != host+":2" || f.State != Unanswered || f.Timeout == 0 {
			t.Errorf("from %s to %s:1: got %+v", client, host, f)
		}
	}
}

func TestTCPStates(t *testing.T) {
	table := newTable(t)
	lab.Listen(t, "127.0.0.1:2")
	open, err := net.Dial("tcp", "127.0.0.1:2")
	lab.Must(t, err)
	defer open.Close()
	attempt(t, 3)
	lab.Listen(t, "127.0.0.1:4")
	attempt(t, 4)

	server := lab.Listen(t, "127.0.0.1:5")
	closed, err := net.Dial("tcp", "127.0.0.1:5")
	lab.Must(t, err)
	accepted, err := server.Accept()
	lab.Must(t, err)
	lab.Must(t, closed.Close())
	_, err = io.ReadAll(accepted)
	lab.Must(t, errors.Join(err, accepted.Close()))

	got := map[uint16]State{}
	for _, f := range dump(t, table, Filter{}) {
		got[f.Destination.Port()] = f.State
	}
	if len(got) != 4 || got[2] != Open || got[3] != Unanswered || got[4] != HalfOpen || got[5] != Closed {
		t.Errorf("states by port: %v", got)
	}
	if flows := dump(t, table, Filter{Unanswered: true}); len(flows) != 1 || flows[0].Destination.Port() != 3 {
		t.Errorf("unanswered: %+v", flows)
	}
}

func TestDeleteSparesOtherFlows(t *testing.T) {
	table := newTable(t)
	send(t, "127.0.0.1:3")
	f := dump(t, table, Filter{})[0]

	if err := table.Delete(Flow{}); !errors.Is(err, errMalformed) {
		t.Errorf("deleting no tuple: %v, want %v", err, errMalformed)
	}
	predecessor := f
	predecessor.ID++
	if err := table.Delete(predecessor); !errors.Is(err, ErrGone) {
		t.Errorf("deleting an earlier flow with the same tuple: %v, want %v", err, ErrGone)
	}
	now, err := table.Get(f)
	lab.Must(t, err)
	lab.Must(t, table.Delete(now))
	if _, err := table.Get(f); !errors.Is(err, ErrGone) {
		t.Errorf("reading a deleted flow: %v, want %v", err, ErrGone)
	}
}

func TestAFlowCostsNoAllocation(t *testing.T) {
	const flows = 500
	table := newTable(t)
	for range flows {
		send(t, "127.0.0.1:3")
	}
	seen := 0
	allocations := testing.AllocsPerRun(1, func() {
		seen = 0
		lab.Must(t, table.Dump(Filter{}, func(Flow) error {
			seen++
			return nil
		}))
	})
	if seen != flows || allocations > flows/10 {
		t.Errorf("%v allocations for %d flows of %d", allocations, seen, flows)
	}
}

// Whatever is accepted must name one flow, since a deletion that names none flushes the table.
func FuzzDecodeFlow(f *testing.F) {
	table := newTable(f)
	send(f, "[::1]:1")
	attempt(f, 3)
	header := netfilter.Header{Type: netfilter.Conntrack(nl.IPCTNL_MSG_CT_GET), Flags: unix.NLM_F_DUMP}
	lab.Must(f, table.dumps.Do(header, nil, func(m netfilter.Message) {
		for length := len(m.Attributes()); length >= 0; length -= 7 {
			f.Add(bytes.Clone([]byte(m.Attributes()[:length])))
		}
	}))
	f.Fuzz(func(t *testing.T, msg []byte) {
		got, err := decodeFlow(msg)
		if err != nil {
			return
		}
		_, source, destination := decodeTuple(got.tuple)
		if !source.IsValid() || destination != got.Destination || !bytes.Contains(msg, got.tuple) {
			t.Errorf("accepted as %+v", got)
		}
	})
}
