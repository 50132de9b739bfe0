//go:build e2e

package e2e

import (
	"errors"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// The plugin's other paths need a kubelet, and are in test/conformance.
func TestThePluginAnswersAUserWhoMayReadAllButNotExec(t *testing.T) {
	plugin := filepath.Join(t.TempDir(), "kubectl-nftproxy")
	lab.Exec(t, exec.Command("go", "build", "-buildvcs=false", "-o", plugin, "../../cmd/kubectl-nftproxy")).Want(0)
	c := cluster.Start(t)
	web := lab.Service{Name: "web", ClusterIP: lab.ClusterIP(1), Endpoints: lab.AbsentEndpoints(1)}
	c.Apply(append(web.Objects(), &v1.Node{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"}, ObjectMeta: metav1.ObjectMeta{Name: "n1"},
	})...)
	c.Kubectl("create", "namespace", "proxies")
	c.Kubectl("create", "serviceaccount", "default", "--namespace=proxies")
	for name, hostNetwork := range map[string]string{"an-impostor": "false", "proxy": "true"} {
		c.Kubectl("run", name, "--namespace=proxies", "--image=any", "--labels=app.kubernetes.io/name=nftproxy",
			`--overrides={"spec": {"nodeName": "n1", "hostNetwork": `+hostNetwork+`}}`)
	}
	c.Kubectl("create", "clusterrole", "auditor", "--verb=get,list", "--resource=nodes,pods,services,endpointslices")
	c.Kubectl("create", "clusterrolebinding", "auditor", "--clusterrole=auditor", "--user=auditor")
	run := func(args string) lab.Result {
		return lab.Exec(t, exec.Command(plugin, append(strings.Fields(args), "--kubeconfig="+c.AdminKubeconfig)...))
	}

	run("explain web").Want(1, "NO ANSWER", "pod proxy is not running")
	lab.Eventually(t, "the role to take effect", func() error {
		if got := run("explain svc/web:80 --as=auditor"); got.Status != 0 {
			return errors.New(got.String())
		}
		return nil
	})
	run("explain svc/web:80 --as=auditor --probe").Want(0, "OK every port", "80/TCP 10.128.0.1:8080 - elsewhere yes",
		"not checked the events", "not checked the nodes", "--probe has no effect")
	run("explain wbe --as=auditor").Want(2, "UNKNOWN no Service in namespace default has it; the nearest is web")
}
