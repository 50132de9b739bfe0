// Package files feeds a [config.Handler] from manifests on disk, in place of an
// API server.
package files

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// maxFileSize is the size of the largest manifest file that is read.
const maxFileSize = 128 << 20

// file is what one manifest file holds.
type file struct {
	path     string
	sum      [sha256.Size]byte
	empty    bool // no document, not even an empty List
	objects  []object
	warnings []string
}

func (f *file) warn(at place, format string, args ...any) {
	f.warnings = append(f.warnings, at.String()+": "+fmt.Sprintf(format, args...))
}

// Load reads the manifests in paths, each a file or a folder. An error names the
// file and the place in it.
func Load(paths []string) (*Snapshot, error) {
	return (&Snapshot{paths: paths}).reload()
}

// reload reads the same paths again, and decodes the files that have changed.
func (s *Snapshot) reload() (*Snapshot, error) {
	next := &Snapshot{paths: s.paths, files: map[string]*file{}, objects: map[key]*object{}}
	for _, path := range s.paths {
		names, err := next.expand(path)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			if next.files[name] != nil {
				continue
			}
			f, err := readFile(name, s.files[name])
			if err != nil {
				return nil, err
			}
			if err := next.add(f); err != nil {
				return nil, err
			}
		}
	}
	next.warnOfEndpoints()
	return next, nil
}

// isManifest reports whether a folder's entry is read. Editors and ConfigMap volumes keep hidden files there.
func isManifest(name string) bool {
	extension := strings.ToLower(filepath.Ext(name))
	return !strings.HasPrefix(name, ".") && slices.Contains([]string{".yaml", ".yml", ".json"}, extension)
}

// expand returns the files that path stands for.
func (s *Snapshot) expand(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, pathError(path, err)
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, pathError(path, err)
	}
	var names []string
	for _, e := range entries {
		switch name := filepath.Join(path, e.Name()); {
		case e.IsDir() && !strings.HasPrefix(e.Name(), "."):
			s.Warnings = append(s.Warnings, name+": a folder inside a folder is not read; give it a --from-files of its own")
		case isManifest(e.Name()):
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		s.Warnings = append(s.Warnings, path+": the folder has no .yaml, .yml or .json file")
	}
	return names, nil
}

func readFile(path string, before *file) (*file, error) {
	content, err := readBytes(path)
	if err != nil {
		return nil, pathError(path, err)
	}
	f := &file{path: path, sum: sha256.Sum256(content)}
	if before != nil && before.sum == f.sum {
		return before, nil
	}
	return f, f.decode(content)
}

func readBytes(path string) ([]byte, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errors.New("not a regular file: save the manifests to one")
	case info.Size() > maxFileSize:
		return nil, fmt.Errorf("%d bytes is over the limit of %d MiB for one file: split it into several",
			info.Size(), maxFileSize>>20)
	}
	r, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	// Read no more than the size that was checked, even if the file grows meanwhile.
	content := make([]byte, info.Size())
	_, err = io.ReadFull(r, content)
	return content, err
}

// pathError puts the path in front of err. It drops the system call and the path that an fs.PathError has already.
func pathError(path string, err error) error {
	if err == nil {
		return nil
	}
	if inner, ok := errors.AsType[*fs.PathError](err); ok {
		err = inner.Err
	}
	return fmt.Errorf("%s: %w", path, err)
}
