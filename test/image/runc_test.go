//go:build e2e

package image

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nftproxy/nftproxy/test/lab"
)

const version = "v0.0.1-test"

// image is an unpacked image.
type image struct {
	rootfs string
	env    []string
}

// buildImage builds for this machine only, and without -trimpath, so that the
// packages compiled for bin/nftproxy are used again.
func buildImage(t *testing.T, base string) image {
	t.Helper()
	dir := t.TempDir()
	run(t, "make", "-C", root, "image", "ARCHS="+runtime.GOARCH, "IMAGE_BUILD_FLAGS=",
		"VERSION="+version, "DIST="+dir, "BASE="+base, "PUSH=")
	layout, bundle := t.TempDir(), filepath.Join(dir, "bundle")
	run(t, "tar", "-C", layout, "-xf", filepath.Join(dir, "nftproxy.tar"))
	run(t, "umoci", "unpack", "--rootless", "--image="+layout+":"+version, bundle)
	spec := decode[struct{ Process struct{ Env []string } }](t, readText(t, filepath.Join(bundle, "config.json")))
	return image{rootfs: filepath.Join(bundle, "rootfs"), env: spec.Process.Env}
}

// showCgroups gives the sandbox a read-only view of cgroups. Rootless runc
// does without them when it cannot write there, but not when there are none.
func showCgroups(t *testing.T) {
	t.Helper()
	run(t, "unshare", "--cgroup", "mount", "-t", "cgroup2", "-o", "ro", "none", "/sys/fs/cgroup")
}

// pod does a kubelet's work for the containers of one pod.
type pod struct {
	image   image
	node    *lab.Node
	spec    v1.PodSpec
	volumes map[string]string // folders by the name of their volume
	account string            // the folder with the ServiceAccount's token

	// sysctls lets privileged containers write /proc/sys. Set it only with a
	// maxPerCore of 0: that limit is the whole machine's.
	sysctls bool
}

type object = map[string]any

// start runs a container in the node's network namespace.
func (p pod) start(t *testing.T, c v1.Container) container {
	t.Helper()
	security := c.SecurityContext
	readOnly := []string{"/proc/sys"}
	if p.sysctls && ptr.Deref(security.Privileged, false) {
		readOnly = nil
	}
	args, env := p.commandLine(c)
	granted := capabilities(security)
	spec, err := json.Marshal(object{
		"ociVersion": "1.0.2",
		"root":       object{"path": p.image.rootfs, "readonly": ptr.Deref(security.ReadOnlyRootFilesystem, false)},
		"mounts":     p.mounts(c),
		"process": object{
			"args": args, "env": env, "cwd": "/",
			"capabilities":    object{"bounding": granted, "permitted": granted, "effective": granted},
			"noNewPrivileges": !ptr.Deref(security.AllowPrivilegeEscalation, true),
		},
		"linux": object{
			"namespaces":    []object{{"type": "mount"}, {"type": "pid"}, {"type": "ipc"}, {"type": "network", "path": p.node.NS.Path()}},
			"readonlyPaths": readOnly,
		},
	})
	lab.Must(t, err)

	runc, id := []string{"--rootless=true", "--root=" + t.TempDir()}, "nftproxy-test-"+rand.Text()
	bundle := folder(t, map[string]string{"config.json": string(spec)})
	process := lab.Start(t, c.Name, exec.Command(lab.Tool(t, "runc"), append(runc, "run", "--bundle="+bundle, id)...))
	t.Cleanup(func() { process.Stop() }) // runc passes SIGTERM on, which it cannot do with SIGKILL
	return container{process, slices.Concat([]string{lab.Tool(t, "runc")}, runc, []string{"exec", id})}
}

// container is one that has been started.
type container struct {
	*lab.Process
	enter []string
}

// exec runs a command in the container, as a probe does.
func (c container) exec(command []string) error {
	if out, err := exec.Command(c.enter[0], slices.Concat(c.enter[1:], command)...).CombinedOutput(); err != nil {
		return fmt.Errorf("%q: %w: %s", command, err, out)
	}
	return nil
}

func (p pod) commandLine(c v1.Container) (args, env []string) {
	args, env = slices.Concat(c.Command, c.Args), slices.Clone(p.image.env)
	for _, variable := range c.Env {
		if from := variable.ValueFrom; from != nil && from.FieldRef.FieldPath == "spec.nodeName" {
			variable.Value = p.node.Name
		}
		env = append(env, variable.Name+"="+variable.Value)
		for i := range args {
			args[i] = strings.ReplaceAll(args[i], "$("+variable.Name+")", variable.Value)
		}
	}
	return args, env
}

func (p pod) mounts(c v1.Container) []object {
	mount := func(kind, source, destination string, options ...string) object {
		return object{"type": kind, "source": source, "destination": destination, "options": options}
	}
	mounts := []object{
		mount("proc", "proc", "/proc"),
		mount("tmpfs", "tmpfs", "/dev"),
		mount("sysfs", "sysfs", "/sys", "ro"),
		mount("bind", p.account, "/var/run/secrets/kubernetes.io/serviceaccount", "bind", "ro"),
	}
	for _, m := range c.VolumeMounts {
		mounts = append(mounts, mount("bind", p.volumes[m.Name], m.MountPath, "bind", "ro"))
	}
	return mounts
}

// capabilityNames is in the kernel's order.
var capabilityNames = strings.Fields(`CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP
	LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO
	SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE`)

// capabilities returns those that are added or, for a privileged container, those that the test has.
func capabilities(security *v1.SecurityContext) (granted []string) {
	for number, name := range capabilityNames {
		held, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, uintptr(number), 0, 0, 0)
		added := security.Capabilities != nil && slices.Contains(security.Capabilities.Add, v1.Capability(name))
		if added || held == 1 && ptr.Deref(security.Privileged, false) {
			granted = append(granted, "CAP_"+name)
		}
	}
	return granted
}

// project fills dir as a kubelet fills a ConfigMap's volume, the first time and on a change.
func project(t *testing.T, dir string, files map[string]string) {
	t.Helper()
	revision := ".." + rand.Text()
	lab.Must(t, os.CopyFS(filepath.Join(dir, revision), os.DirFS(folder(t, files))))
	lab.Must(t, os.Symlink(revision, filepath.Join(dir, "..new")))
	lab.Must(t, os.Rename(filepath.Join(dir, "..new"), filepath.Join(dir, "..data")))
	for name := range files {
		if err := os.Symlink("..data/"+name, filepath.Join(dir, name)); !os.IsExist(err) {
			lab.Must(t, err)
		}
	}
}
