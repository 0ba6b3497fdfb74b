package main

import (
	"crypto/rand"
	"io"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"p2pd/internal/proto"
)

// nameSuffix is long enough to tell apart the hosts of a job that all have one hostname.
const nameSuffix = 6

// makePrivate sets what keeps a job's own daemon apart from all others, and the defaults that let several share a host.
func (s *serveSettings) makePrivate(flags *pflag.FlagSet) (log io.Writer) {
	c := &s.config
	c.Private, c.Cluster, c.Socket, c.Seeds = true, s.private, proto.PrivatePrefix+s.private, nil
	for name, value := range map[string]string{"link-port": "0", "gossip-port": "0", "http-port": "0", "log-level": "warn"} {
		if !flags.Changed(name) {
			_ = flags.Set(name, value) // these values are valid
		}
	}
	return os.Stdout
}

func privateName(hostname string) string {
	return hostname + "-" + strings.ToLower(rand.Text()[:nameSuffix])
}

// releaseStarter closes the pipe on which the starter awaits an error, and sends any later one to the log.
func releaseStarter() error { return unix.Dup3(unix.Stdout, unix.Stderr, 0) }
