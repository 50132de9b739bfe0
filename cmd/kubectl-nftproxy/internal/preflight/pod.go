// Package preflight derives, from a pod of kube-proxy, one that runs nftproxy's
// doctor with the same flags, files, identity and privileges.
package preflight

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"

	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
)

const (
	name             = "nftproxy-preflight"
	wrapperContainer = "wrapper"
)

// Options describe the doctor's pod.
type Options struct {
	Image string
	// PullSecrets are added to those of kube-proxy.
	PullSecrets []string
	// Command is the doctor's command line, to which kube-proxy's flags are added.
	Command []string
	Timeout time.Duration
}

// Pod returns a pod that runs doctor on the node of a kube-proxy pod.
//
// Some distributions start kube-proxy through another program, such as a shell or go-runner. If nftproxy's image lacks
// that program, a swap of the image would leave the node without a proxy. So the pod then gets a second, unprivileged
// container that tries to run the program: see [Blocker].
//
// The pod has none of kube-proxy's labels, or the DaemonSet would adopt it. It has no ports, which would collide with
// kube-proxy's. It has no resource requests or priority, which could get another pod evicted.
func Pod(kubeProxy *v1.Pod, o Options) (*v1.Pod, error) {
	kubeProxy = kubeProxy.DeepCopy()
	spec, container := kubeProxy.Spec, cluster.Container(kubeProxy)
	flags, wrapper, err := commandLine(container)
	if err != nil {
		return nil, fmt.Errorf("cannot tell the flags of pod %s: %w", kubeProxy.Name, err)
	}
	for _, secret := range o.PullSecrets {
		spec.ImagePullSecrets = append(spec.ImagePullSecrets, v1.LocalObjectReference{Name: secret})
	}
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name:      name + "-" + rand.String(10),
			Namespace: kubeProxy.Namespace,
			Labels:    map[string]string{"app.kubernetes.io/name": name},
			// If the plugin is killed, the pod goes when kube-proxy's does.
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: kubeProxy.Name, UID: kubeProxy.UID}},
		},
		Spec: v1.PodSpec{
			NodeName:                     spec.NodeName,
			HostNetwork:                  spec.HostNetwork,
			HostAliases:                  spec.HostAliases,
			DNSPolicy:                    spec.DNSPolicy,
			DNSConfig:                    spec.DNSConfig,
			ServiceAccountName:           spec.ServiceAccountName,
			AutomountServiceAccountToken: spec.AutomountServiceAccountToken,
			SecurityContext:              spec.SecurityContext,
			ImagePullSecrets:             spec.ImagePullSecrets,
			Volumes:                      spec.Volumes,
			Tolerations:                  []v1.Toleration{{Operator: v1.TolerationOpExists}},
			RestartPolicy:                v1.RestartPolicyNever,
			ActiveDeadlineSeconds:        new(int64(o.Timeout/time.Second) + 1),
			Containers: []v1.Container{{
				Name:            "nftproxy",
				Image:           o.Image,
				Command:         slices.Concat(o.Command, flags),
				WorkingDir:      container.WorkingDir,
				Env:             container.Env,
				EnvFrom:         container.EnvFrom,
				VolumeMounts:    container.VolumeMounts,
				SecurityContext: container.SecurityContext,
			}},
		},
	}
	if wrapper != "" {
		pod.Spec.Containers = append(pod.Spec.Containers,
			v1.Container{Name: wrapperContainer, Image: o.Image, Command: []string{wrapper, "--help"}})
	}
	return pod, nil
}

// Blocker takes the doctor's pod after it has ended. If the image could not run the program that starts kube-proxy, it
// returns a message that says so.
func Blocker(pod *v1.Pod) string {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == wrapperContainer && cluster.FailedToStart(status) {
			return pod.Spec.Containers[1].Command[0] + " starts kube-proxy, and the image cannot run it: " +
				"build the image with BASE, or make the command start with /usr/local/bin/kube-proxy"
		}
	}
	return ""
}

var (
	redirection = regexp.MustCompile(`^[0-9&]?[<>]`)
	// plainWord matches a flag that a shell would pass on unchanged, so that it can be given to doctor without one.
	// $(NAME) is allowed, since the kubelet expands that before the shell sees it.
	plainWord = regexp.MustCompile(`^([\w.,:=/@+%\[\]-]|\$\([A-Z_0-9]+\))+$`)
)

// inEveryImage has the names by which an image runs as kube-proxy even if it was built without BASE.
var inEveryImage = []string{"kube-proxy", "/usr/local/bin/kube-proxy"}

func isKubeProxy(word string) bool {
	return path.Base(word) == "kube-proxy" && !strings.HasPrefix(word, "-")
}

// commandLine finds kube-proxy's flags, which may follow a wrapper such as go-runner, or be in a shell script. A
// kube-proxy at an unusual path is returned as the wrapper too, since the image may lack it likewise.
func commandLine(c *v1.Container) (flags []string, wrapper string, err error) {
	words := slices.Concat(c.Command, c.Args)
	if script := slices.Index(words, "-c") + 1; script > 0 && script < len(words) {
		flags, err = scriptFlags(words[script])
		return flags, words[0], err
	}
	switch i := slices.IndexFunc(words, isKubeProxy); {
	case i == 0 && slices.Contains(inEveryImage, words[0]):
		return words[1:], "", nil
	case i >= 0:
		return words[i+1:], words[0], nil
	case len(c.Command) == 0: // the image's entry point
		return words, "", nil
	}
	return nil, "", errors.New("its command does not name kube-proxy")
}

func scriptFlags(script string) ([]string, error) {
	for line := range strings.Lines(strings.ReplaceAll(script, "\\\n", " ")) {
		words := strings.Fields(line)
		i := slices.IndexFunc(words, isKubeProxy)
		if i < 0 || i > 0 && !slices.Contains([]string{"exec", "&&"}, words[i-1]) {
			continue
		}
		flags := words[i+1:]
		if end := slices.IndexFunc(flags, redirection.MatchString); end >= 0 {
			flags = flags[:end]
		}
		for _, flag := range flags {
			if !plainWord.MatchString(flag) {
				return nil, fmt.Errorf("only its shell can expand %s", flag)
			}
		}
		return flags, nil
	}
	return nil, errors.New("its script does not run kube-proxy")
}
