package main

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"sync"

	"go.uber.org/zap"
)

// reloaded is what some files hold. They are read at each use, as etcd reads its certificates, so
// that they can be renewed in place.
type reloaded[T any] struct {
	flags  string
	paths  []string
	parse  func(files [][]byte) (T, error)
	logger *zap.Logger

	mu sync.Mutex
	// value is the last good one, and was parsed from files.
	value T
	files [][]byte
	// fault has been logged, and is not logged again while it lasts.
	fault string
}

// load returns an error unless the files are good now.
func load[T any](logger *zap.Logger, flags string, parse func([][]byte) (T, error), paths ...string) (*reloaded[T], error) {
	r := &reloaded[T]{flags: flags, paths: paths, parse: parse, logger: logger}
	if _, err := r.refresh(); err != nil {
		return nil, fmt.Errorf("%s: %w", flags, err)
	}
	return r, nil
}

// current returns the last good value if a file is missing, bad or half written. For a flag that was
// not given, r is nil and the value is zero.
func (r *reloaded[T]) current() (value T) {
	if r == nil {
		return value
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	changed, err := r.refresh()
	switch {
	case err == nil:
		r.fault = ""
		if changed {
			r.logger.Info("reloaded a file", zap.String("flag", r.flags), zap.Strings("paths", r.paths))
		}
	case err.Error() != r.fault:
		r.fault = err.Error()
		r.logger.Warn("cannot reload a file, so its last good version stays in use", zap.String("flag", r.flags), zap.Strings("paths", r.paths), zap.Error(err))
	}
	return r.value
}

func (r *reloaded[T]) refresh() (changed bool, err error) {
	files := make([][]byte, len(r.paths))
	for i, path := range r.paths {
		if files[i], err = os.ReadFile(path); err != nil {
			return false, err
		}
	}
	if slices.EqualFunc(files, r.files, bytes.Equal) {
		return false, nil
	}
	value, err := r.parse(files)
	if err != nil {
		return false, err
	}
	r.value, r.files = value, files
	return true, nil
}
