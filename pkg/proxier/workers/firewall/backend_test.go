package firewall

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestATableThatCannotBeReadIsNotTakenForEmpty(t *testing.T) {
	node := lab.New(t).AddNode("node")
	node.UseIPTables(lab.IPTablesLegacy)
	node.Restore(lab.IPTablesNFT, "*filter\n:KUBE-FORWARD -\nCOMMIT\n")
	lab.Must(t, node.NS.Do(func() error {
		var conn iptables.Conn
		defer conn.Close()
		first := newPass(&conn, nil)

		// A thread has capabilities of its own, and Do keeps this function on one.
		header, all := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
		if err := unix.Capget(&header, &all[0]); err != nil {
			return err
		}
		fewer := all
		fewer[0].Effective &^= 1 << unix.CAP_NET_ADMIN
		if err := unix.Capset(&header, &fewer[0]); err != nil {
			return err
		}
		second := newPass(&conn, first)
		if second.err == nil || second.home != (home{iptables.Legacy, byHint}) || !second.table(iptables.Legacy, model.IPv4, iptables.Mangle).Has(hintChain) {
			t.Errorf("after %v, the home is %+v", second.err, second.home)
		}
		return errors.Join(first.err, unix.Capset(&header, &all[0]))
	}))
}
