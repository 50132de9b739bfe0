// Command kubectl-nftproxy is the kubectl plugin. It puts a question to the
// proxy on every node, and groups the nodes that agree.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // kubectl has this provider built in
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
)

// version is set by the build.
var version string

func main() {
	version = cli.Version(version)
	klog.SetLogger(logr.Discard()) // client-go logs errors that it also returns
	complain := func(err error) { fmt.Fprintln(os.Stderr, "error:", screen.Escape(err.Error())) }
	os.Exit(cli.Run(newRootCommand(), complain, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP))
}

// kubeFlags are kubectl's flags for reaching a cluster.
type kubeFlags struct {
	rules     *clientcmd.ClientConfigLoadingRules
	overrides clientcmd.ConfigOverrides
}

func (k *kubeFlags) client() (*cluster.Client, error) {
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(k.rules, &k.overrides).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("no cluster is configured: set KUBECONFIG, or give --kubeconfig")
	}
	if err != nil {
		return nil, err
	}
	config.UserAgent = "kubectl-nftproxy/" + version
	return cluster.New(config)
}

// proxyNamespace ignores the context's namespace, which is that of the user's own work.
func (k *kubeFlags) proxyNamespace() string {
	return cmp.Or(k.overrides.Context.Namespace, metav1.NamespaceSystem)
}

// contextNamespace ignores --namespace, which is that of the proxy.
func (k *kubeFlags) contextNamespace() (string, error) {
	overrides := k.overrides
	overrides.Context.Namespace = ""
	namespace, _, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(k.rules, &overrides).Namespace()
	return namespace, err
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "kubectl-nftproxy",
		Short: "Ask nftproxy on every node",
		Long: `Ask nftproxy on every node, and group the nodes that agree. The odd ones come last.

The exit status is 2 if nftproxy's is on some node, or if a node does not answer. It is 1 if none gives a report.`,
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl nftproxy"},
		Version:     version,
	}
	root.SetVersionTemplate("kubectl-nftproxy {{.Version}}\n")
	root.CompletionOptions.DisableDefaultCmd = true // a shell completes kubectl, and not its plugins

	kube := &kubeFlags{rules: clientcmd.NewDefaultClientConfigLoadingRules()}
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	names.ContextOverrideFlags.Namespace.Description = "The namespace of the proxy's pods (default kube-system)"
	clientcmd.BindOverrideFlags(&kube.overrides, root.PersistentFlags(), names)
	root.PersistentFlags().StringVar(&kube.rules.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "",
		"The kubeconfig `file`, instead of those in KUBECONFIG")

	root.AddCommand(
		newStatusCommand(kube), newExplainCommand(kube), newFlowsCommand(kube), newDoctorCommand(kube),
		newTraceCommand(kube), newPreflightCommand(kube))
	return root
}
