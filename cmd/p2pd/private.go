package main

import (
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"p2pd/internal/handover"
	"p2pd/internal/proto"
)

// nameSuffix is long enough to tell apart the hosts of a job that all have one hostname.
const nameSuffix = 6

// takeHandover makes this the job's one daemon on this host. A successor gets its predecessor's working folder.
func (s *serveSettings) takeHandover() (*handover.Handover, error) {
	if !s.isSuccessor {
		return handover.Begin(s.private)
	}
	inherited, err := handover.Inherit()
	if err != nil {
		return nil, err
	}
	_ = os.Chdir(inherited.Self().Folder) // If that has gone, a setting that needs it says so.
	return inherited, nil
}

// makePrivate sets what keeps a job's own daemon apart from all others, and the defaults that let several share a host.
func (s *serveSettings) makePrivate(flags *pflag.FlagSet, note *handover.Note) (log io.Writer) {
	c := &s.config
	c.Private, c.Socket = true, proto.PrivatePrefix+s.private
	c.Note = note
	if s.isSuccessor {
		c.Name = note.Self().Name
	}

	defaults := map[string]string{"http-port": "0", "log-level": "warn"}
	// The daemons of `p2pd run --join` find each other as deployed ones do, so they keep the usual ports and cluster.
	if !s.isForRun {
		c.Seeds = nil
		c.Cluster, _, _ = strings.Cut(s.private, ".") // what follows a dot tells apart a job's daemons on one host
		defaults["link-port"], defaults["gossip-port"] = "0", "0"
	}
	for name, value := range defaults {
		if !flags.Changed(name) {
			_ = flags.Set(name, value) // these values are valid
		}
	}
	return os.Stdout
}

// errNoSharedKey stops `p2pd run --join` from making a key as `p2pd serve` does, since each node would make another.
var errNoSharedKey = errors.New("--join needs a key that all the nodes have: make one with `p2pd keygen FILE`, copy it to them, and name it in P2PD_KEY_FILE")

func hasOwnKey() bool {
	folder, err := os.UserConfigDir()
	if err != nil {
		return false
	}
	_, err = os.Stat(filepath.Join(folder, ownKey))
	return err == nil
}

func privateName(hostname string) string {
	return hostname + "-" + strings.ToLower(rand.Text()[:nameSuffix])
}

// welcomeRanks lets ranks have the handover. It then closes the pipe on which the starter awaits an error, and sends any later one to the log.
func (s *serveSettings) welcomeRanks(h *handover.Handover, key []byte) error {
	if !s.sharesKey {
		key = nil
	}
	go h.Serve(key)
	return unix.Dup3(unix.Stdout, unix.Stderr, 0)
}
