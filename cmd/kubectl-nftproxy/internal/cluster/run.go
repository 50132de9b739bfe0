package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	pollInterval = time.Second
	writeTimeout = 15 * time.Second
)

// Run creates a pod, and returns its last state and the proxy container's log
// once it has ended. It removes the pod whatever happens, also after ctx is done.
func (c *Client) Run(ctx context.Context, pod *v1.Pod) (latest *v1.Pod, log []byte, err error) {
	// A request that fails may have created the pod all the same.
	defer func() { err = errors.Join(err, c.remove(ctx, pod)) }()
	latest, err = c.create(ctx, pod)
	if err != nil {
		return nil, nil, fmt.Errorf("create pod: %w", err)
	}

	err = wait.PollUntilContextCancel(ctx, pollInterval, false, func(ctx context.Context) (bool, error) {
		current, err := c.Pod(ctx, pod.Namespace, pod.Name)
		if err != nil {
			return false, err
		}
		latest = current
		return ended(latest)
	})
	if ctx.Err() != nil {
		return nil, nil, errors.Join(context.Cause(ctx), CheckRunning(latest))
	}
	if err != nil {
		return nil, nil, err
	}
	log, err = c.rest.Get().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("log").
		Param("container", Container(pod).Name).Do(ctx).Raw()
	return latest, log, err
}

// ended reports whether all of a pod's containers have exited or failed to start. It returns an error if the proxy's
// container will never run, as when its image cannot be pulled.
func ended(pod *v1.Pod) (bool, error) {
	status := containerStatus(pod)
	switch {
	case status.State.Terminated != nil && !FailedToStart(status):
		return !slices.ContainsFunc(pod.Status.ContainerStatuses, func(s v1.ContainerStatus) bool {
			return s.State.Terminated == nil && !FailedToStart(s)
		}), nil
	case pod.Status.Phase == v1.PodFailed:
		return false, CheckRunning(pod)
	case status.State.Waiting != nil && status.State.Waiting.Reason != "ContainerCreating":
		return false, CheckRunning(pod)
	}
	return false, nil
}

// FailedToStart reports whether the runtime could not execute a container's command.
func FailedToStart(s v1.ContainerStatus) bool {
	// CRI-O finds a missing program when it creates the container, and containerd when it starts it.
	if waiting := s.State.Waiting; waiting != nil {
		return waiting.Reason == "CreateContainerError" || waiting.Reason == "RunContainerError"
	}
	ended := s.State.Terminated
	return ended != nil && (ended.Reason == "StartError" || ended.Reason == "ContainerCannotRun")
}

// create is not cancelled with ctx. The API server could carry out a cancelled request after Run has tried to remove
// the pod, which would then stay.
func (c *Client) create(ctx context.Context, pod *v1.Pod) (*v1.Pod, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	created := new(v1.Pod)
	err := c.rest.Post().Namespace(pod.Namespace).Resource("pods").Body(pod).Do(ctx).Into(created)
	return created, err
}

func (c *Client) remove(ctx context.Context, pod *v1.Pod) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	// With a grace period, the API server would wait for the kubelet, and the pod of an unreachable node would stay.
	err := c.rest.Delete().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).
		Body(metav1.NewDeleteOptions(0)).Do(ctx).Error()
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("remove pod %s: %w", pod.Name, err)
	}
	return nil
}
