// Command kubectl-nftproxy is the kubectl plugin. It puts a question to the
// proxy on every node, and groups the nodes that agree.
package main

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // kubectl has this provider built in
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
)

// version is set by the build.
var version string

var errNoCluster = errors.New("no cluster is configured: set KUBECONFIG, or give --kubeconfig")

func main() {
	version = cli.Version(version)
	klog.SetLogger(logr.Discard()) // client-go logs errors that it also returns
	complain := func(err error) { fmt.Fprintln(os.Stderr, "error:", screen.Escape(err.Error())) }
	root := newRootCommand()
	root.SetArgs(arguments(os.Args))
	os.Exit(cli.Run(root, complain, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP))
}

// kubeFlags are kubectl's flags for reaching a cluster.
type kubeFlags struct {
	rules     *clientcmd.ClientConfigLoadingRules
	overrides clientcmd.ConfigOverrides
}

func (k *kubeFlags) client() (*cluster.Client, error) {
	config, err := k.config().ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errNoCluster
	}
	if err != nil {
		return nil, err
	}
	config.UserAgent = "kubectl-nftproxy/" + version
	return cluster.New(config)
}

// namespace is that of the user's Services and pods: --namespace, or else the context's.
func (k *kubeFlags) namespace() (string, error) {
	namespace, _, err := k.config().Namespace()
	if clientcmd.IsEmptyConfig(err) {
		return "", errNoCluster
	}
	return namespace, err
}

func (k *kubeFlags) config() clientcmd.ClientConfig {
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(k.rules, &k.overrides)
}

// target reads a command's argument, and puts a bare name in the user's namespace.
func (k *kubeFlags) target(text string) (target.Target, error) {
	t, err := target.Parse(text)
	if err == nil && t.IsName() && t.Name.Namespace == "" {
		t.Name.Namespace, err = k.namespace()
	}
	return t, err
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "kubectl-nftproxy",
		Short: "Ask nftproxy on every node",
		Long: `Ask nftproxy on every node, and group the nodes that agree. The odd ones come last.

The exit status is 2 if some node reports a fault or does not answer. It is 1 if no node gives a report.`,
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl nftproxy"},
		Version:     version,
	}
	root.SetVersionTemplate("kubectl-nftproxy {{.Version}}\n")
	root.CompletionOptions.DisableDefaultCmd = true // a shell completes kubectl, which asks its plugins

	kube := &kubeFlags{rules: clientcmd.NewDefaultClientConfigLoadingRules()}
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	names.ContextOverrideFlags.Namespace.Description = "The namespace of the Service, and of the pod that --pod names"
	clientcmd.BindOverrideFlags(&kube.overrides, root.PersistentFlags(), names)
	root.PersistentFlags().StringVar(&kube.rules.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "",
		"The kubeconfig `file`, instead of those in KUBECONFIG")

	completeFlag(root, "namespace", kube.completeNamespace)
	completeFlag(root, "context", kube.completeContext)

	root.AddCommand(
		newStatusCommand(kube), newExplainCommand(kube), newFlowsCommand(kube), newDoctorCommand(kube),
		newTraceCommand(kube), newPreflightCommand(kube))
	return root
}
