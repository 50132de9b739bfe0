package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// configHead leaves the machine's conntrack limit alone, which the flag cannot beside a file.
const configHead = `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
`

// SaveFunc is one way to change a file.
type SaveFunc func(path string, text []byte) error

// Config is a configuration file.
type Config struct {
	Path string
	rig  *Rig
	save SaveFunc
}

// NewConfig writes a configuration file with these YAML fields, which must not include conntrack.
func (r *Rig) NewConfig(fields string, save SaveFunc) Config {
	r.Helper()
	c := Config{filepath.Join(r.TempDir(), "config.conf"), r, save}
	c.Set(fields)
	return c
}

// Flag returns the argument that names the file.
func (c Config) Flag() string { return "--config=" + c.Path }

// Set replaces the fields.
func (c Config) Set(fields string) {
	c.rig.Helper()
	c.rig.Must(c.save(c.Path, []byte(configHead+fields+"\n")))
}

// Reload is Set, and waits until the rig's proxy has counted that result: "success" or "failure".
func (c Config) Reload(fields, result string) {
	c.rig.Helper()
	p := c.rig.Proxy
	count := func() float64 { return p.Metric("nftproxy_config_reloads_total", `result="`+result+`"`) }
	before := count()
	c.Set(fields)
	p.Await(Patience, func() error {
		if count() == before {
			return fmt.Errorf("no reload with the result %s for %q", result, fields)
		}
		return nil
	})
}

// WriteInPlace truncates a file and writes it.
func WriteInPlace(path string, text []byte) error { return os.WriteFile(path, text, 0o644) }

// RenameOver replaces a file as an editor does.
func RenameOver(path string, text []byte) error {
	return errors.Join(WriteInPlace(path+".new", text), os.Rename(path+".new", path))
}

// AsConfigMap updates a file as kubelet updates a ConfigMap volume.
func AsConfigMap(path string, text []byte) error {
	volume, name := filepath.Split(path)
	data := filepath.Join(volume, "..data")
	old, _ := os.Readlink(data) // there is none at first
	dir, err := os.MkdirTemp(volume, "..version")
	if err != nil {
		return err
	}
	err = errors.Join(
		WriteInPlace(filepath.Join(dir, name), text),
		os.Symlink(filepath.Base(dir), data+"_tmp"),
		os.Rename(data+"_tmp", data),
	)
	if old == "" {
		return errors.Join(err, os.Symlink(filepath.Join("..data", name), path))
	}
	return errors.Join(err, os.RemoveAll(filepath.Join(volume, old)))
}
