package main

import (
	"encoding/base64"
	"log/slog"
	"os"
	"testing"

	"p2pd/internal/daemon"
	"p2pd/internal/keyfile"
	. "p2pd/internal/testbed"
)

func TestAReadingFromBeforeSIGHUPDoesNotBringBackARemovedKey(t *testing.T) {
	old, fresh := [][]byte{keyfile.NewKey()}, [][]byte{keyfile.NewKey()}
	path := keyFileOf(t, old[0])
	d := Start(t, 1, daemon.Config{Keys: old, KeyFile: path}).Daemons[0]
	follower := &keyFollower{path: path, daemon: d, log: slog.New(slog.DiscardHandler), keys: old}

	stale := keyfile.Reread(path)
	Must(t, os.WriteFile(path, []byte(base64.StdEncoding.EncodeToString(fresh[0])), 0o600))
	follower.reload()
	follower.settled(stale)

	finds(t, []string{"--socket", d.Socket()}, "ok key", keyfile.Fingerprints(fresh))
}

func TestTheDoctorNamesTheKeysInUseWhateverTheFileHolds(t *testing.T) {
	keys := [][]byte{keyfile.NewKey()}
	exposed := keyFileOf(t, keys[0])
	Must(t, os.Chmod(exposed, 0o644))
	files := []struct{ path, finding string }{
		{os.DevNull, "ok key"}, // like a pipe, it is no regular file
		{t.TempDir(), "warn key"},
		{exposed, "warn key"},
		{fileWith(t, "half a key"), "warn key"},
		{keyFileOf(t, keyfile.NewKey()), "warn key"},
	}
	for _, file := range files {
		d := Start(t, 1, daemon.Config{Keys: keys, KeyFile: file.path}).Daemons[0]
		finds(t, []string{"--socket", d.Socket()}, file.finding, keyfile.Fingerprints(keys))
	}
}

func TestTheDoctorChecksTheKeyFileOfAJobsOwnDaemon(t *testing.T) {
	config := daemon.Config{KeyFile: fileWith(t, "half a key")}
	d := Start(t, 0, config).Add(func(c *daemon.Config) { c.Private = true })
	finds(t, []string{"--socket", d.Socket()}, "warn key", "line 1")
}
