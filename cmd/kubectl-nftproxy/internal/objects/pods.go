package objects

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Check compares a Service's selector and targetPorts with its pods, to add to the nodes' answers. It returns nil if it
// has nothing to add. refused says that some endpoint refused a probe. Only then does it remark on a numeric
// targetPort, since a pod can listen on a port that it does not declare.
func Check(in Input, refused bool) *Report {
	r := &Report{Name: in.name()}
	r.checkPods(in)
	if !refused {
		r.Notes = nil
	}
	if len(r.Findings) == 0 && (!refused || len(r.Notes)+len(r.Unchecked) == 0) {
		return nil
	}
	return r
}

func (in Input) name() string { return in.Service.Namespace + "/" + in.Service.Name }

// asks reports whether the target is about a port of the Service.
func (in Input) asks(port model.ServicePort) bool {
	isHealthCheck := in.Target.Port != 0 && int32(in.Target.Port) == in.Service.Spec.HealthCheckNodePort
	return in.Target.HasServicePort(port, false) || !in.Target.IsName() && (isHealthCheck || in.Target.HasServicePort(port, true))
}

func (r *Report) checkPods(in Input) {
	switch {
	case len(in.Service.Spec.Selector) == 0 || in.Service.Spec.Type == v1.ServiceTypeExternalName:
	case in.PodsErr != nil:
		r.Unchecked = append(r.Unchecked, fmt.Sprint("the selector and targetPort: ", in.PodsErr))
	case len(in.Pods) == 0:
		r.Findings = append(r.Findings, selectsNothing(in))
	default:
		for _, port := range in.Service.Spec.Ports {
			protocol, _ := model.ParseProtocol(string(port.Protocol))
			if in.asks(model.ServicePort{Name: port.Name, Protocol: protocol, Port: uint16(port.Port), NodePort: uint16(port.NodePort)}) {
				r.checkTargetPort(port, in.Pods)
			}
		}
	}
}

func selectsNothing(in Input) screen.Finding {
	selector, namespace := in.Service.Spec.Selector, in.Service.Namespace
	f := screen.Finding{
		Seen:   fmt.Sprintf("spec.selector %s matches no pod in namespace %s", labels.FormatLabels(selector), namespace),
		Causes: []string{"a mistake in the selector, or in the pods' labels", "the workload has no pods, or has them in another namespace"},
		Next:   fmt.Sprintf("kubectl -n %s get pods --show-labels", namespace),
	}
	best, nearest, pods := math.MaxInt, "", []string(nil)
	for _, pod := range in.OtherPods {
		distance, like := nearestLabels(selector, pod.Labels)
		if len(like) > 0 && distance < best {
			best, nearest, pods = distance, like.String(), nil
		}
		if len(like) > 0 && like.String() == nearest {
			pods = append(pods, pod.Name)
		}
	}
	if nearest != "" {
		f.Seen += fmt.Sprintf("; the nearest labels are %s, on %s", nearest, list(pods))
	}
	return f
}

// nearestLabels picks, for each term of a selector, the label of a pod that is most like it.
func nearestLabels(selector, have map[string]string) (distance int, like labels.Set) {
	like = labels.Set{}
	// A key's prefix, such as app.kubernetes.io/, can be longer than Edits compares. Any difference there counts as one
	// edit.
	keyEdits := func(a, b string) int {
		prefixA, nameA := path.Split(a)
		prefixB, nameB := path.Split(b)
		if prefixA != prefixB {
			return 1 + target.Edits(nameA, nameB)
		}
		return target.Edits(nameA, nameB)
	}
	keys := slices.Sorted(maps.Keys(have))
	for key, value := range selector {
		if len(keys) == 0 {
			break
		}
		edits := func(k string) int { return keyEdits(key, k) + target.Edits(value, have[k]) }
		nearest := slices.MinFunc(keys, func(a, b string) int { return edits(a) - edits(b) })
		distance += edits(nearest)
		like[nearest] = have[nearest]
	}
	return distance, like
}

// declared returns a pod's ports, with those of its sidecars.
func declared(pod *v1.Pod) (ports []v1.ContainerPort) {
	for _, c := range pod.Spec.Containers {
		ports = append(ports, c.Ports...)
	}
	for _, c := range pod.Spec.InitContainers {
		if c.RestartPolicy != nil && *c.RestartPolicy == v1.ContainerRestartPolicyAlways {
			ports = append(ports, c.Ports...)
		}
	}
	return ports
}

// checkTargetPort checks that the pods declare a port's targetPort. A missing name is a fault, since such a pod gets no
// endpoint for the port. A missing number gets only a note, since the pod may listen there anyway.
func (r *Report) checkTargetPort(port v1.ServicePort, pods []v1.Pod) {
	named := port.TargetPort.Type == intstr.String
	isTarget := func(p v1.ContainerPort) bool {
		if named {
			return p.Protocol == port.Protocol && p.Name == port.TargetPort.StrVal
		}
		return p.Protocol == port.Protocol && p.ContainerPort == port.TargetPort.IntVal
	}
	var lacking, instead []string
	for _, pod := range pods {
		if ports := declared(&pod); !slices.ContainsFunc(ports, isTarget) {
			lacking = append(lacking, pod.Name)
			for _, p := range ports {
				instead = append(instead, strings.TrimSpace(fmt.Sprintf("%s %d/%s", p.Name, p.ContainerPort, p.Protocol)))
			}
		}
	}
	subject := fmt.Sprintf("targetPort %s of port %d/%s", port.TargetPort.String(), port.Port, port.Protocol)
	missing := fmt.Sprintf("%s is not declared by %d of %s (%s), which declare %s",
		subject, len(lacking), model.Count(len(pods), "pod"), list(lacking), cmp.Or(list(instead), "no port"))
	switch {
	case len(lacking) == 0:
		r.Notes = append(r.Notes, subject+" is declared by every pod, so it is unlikely to be wrong")
	case named:
		r.Findings = append(r.Findings, screen.Finding{Seen: missing + "; those pods get none of its connections"})
	case len(instead) == 0:
		r.Notes = append(r.Notes, subject+" cannot be checked, since the pods declare no port")
	default:
		r.Notes = append(r.Notes, missing+"; it is wrong unless they listen there all the same")
	}
}
