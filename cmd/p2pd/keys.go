package main

// A running daemon follows its key file. A file that cannot be used changes nothing, and is reported until it is mended.

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"p2pd/internal/daemon"
	"p2pd/internal/keyfile"
)

// keyFollower gives a daemon the keys that its file holds.
type keyFollower struct {
	path   string
	daemon *daemon.Daemon
	log    *slog.Logger
	isPipe bool // the file could be read only once

	mu    sync.Mutex // guards what follows, and keeps SIGHUP and the watch from setting keys at once
	keys  [][]byte
	fault error // why the file cannot be used, or nil
}

// followKeys watches the daemon's key file in the background until ctx ends.
func followKeys(ctx context.Context, d *daemon.Daemon, config daemon.Config) *keyFollower {
	f := &keyFollower{path: config.KeyFile, daemon: d, log: config.Log, keys: config.Keys}
	f.isPipe = !keyfile.IsRegular(f.path)
	if !f.isPipe {
		go keyfile.Watch(ctx, f.path, func(content keyfile.Content) { _, _ = f.apply(content) }) // apply reports its errors
	}
	return f
}

// reload answers SIGHUP. It does not wait for the file to settle, and it logs the outcome even if nothing has changed.
func (f *keyFollower) reload() {
	switch {
	case f.isPipe:
		f.log.Warn("kept the old keys", "cause", "they came from a pipe, which cannot be read again")
		return
	case isCredential(f.path):
		f.log.Warn("the key file is a credential, which systemd copies only at the start: restart the service to change the keys, or use the units that come with p2pd")
		return
	}

	isNews, err := f.apply(keyfile.Reread(f.path))
	switch {
	case isNews: // apply has logged it
	case err != nil:
		f.log.Error("kept the old keys", "cause", err)
	default:
		f.log.Info("read the keys again, and they have not changed")
	}
}

// apply logs what is news: other keys, another fault, or the end of a fault.
func (f *keyFollower) apply(content keyfile.Content) (isNews bool, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()

	keys, err := content.Keys()
	changed := err == nil && !slices.EqualFunc(keys, f.keys, bytes.Equal)
	if changed {
		err = f.daemon.SetKeys(keys)
	}
	faultChanged := fmt.Sprint(err) != fmt.Sprint(f.fault)
	f.fault = err
	f.daemon.SetKeyFileFault(err)

	switch {
	case err != nil && faultChanged:
		f.log.Error("kept the old keys", "cause", err)
	case err != nil:
	case changed:
		f.logChange(keys)
		f.keys = keys
	case faultChanged:
		f.log.Info("the key file can be used again, and its keys have not changed")
	}
	return changed || faultChanged, err
}

// logChange needs f.mu.
func (f *keyFollower) logChange(keys [][]byte) {
	wasInUse := func(key []byte) bool {
		return slices.ContainsFunc(f.keys, func(old []byte) bool { return bytes.Equal(old, key) })
	}
	f.log.Info("the keys have changed", "fingerprints", keyfile.Fingerprints(keys))
	if !slices.ContainsFunc(keys, wasInUse) {
		f.log.Warn("the key file has none of the old keys, so this node is cut off from the nodes that have only those")
	}
}
