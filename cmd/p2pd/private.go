package main

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"p2pd/internal/proto"
)

// keySocketPrefix starts the abstract socket at which a job's own daemon shares its key.
const keySocketPrefix = "@p2pd.key-"

// nameSuffix is long enough to tell apart the hosts of a job that all have one hostname.
const nameSuffix = 6

// makePrivate sets what keeps a job's own daemon apart from all others, and the defaults that let several share a host.
func (s *serveSettings) makePrivate(flags *pflag.FlagSet) (log io.Writer) {
	c := &s.config
	c.Private, c.Socket, c.Seeds = true, proto.PrivatePrefix+s.private, nil
	c.Cluster, _, _ = strings.Cut(s.private, ".") // what follows a dot tells apart a job's daemons on one host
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

// shareKey gives a job's fresh key to the processes of this user, until the listener is closed. Within a job of
// another backend, that is how a group gets the key that an earlier group made, though they have no rank in common.
func shareKey(job string, key []byte) (io.Closer, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: keySocketPrefix + job})
	if err != nil {
		return nil, err
	}
	go func() {
		defer listener.Close() // after an error, ranks must not wait for an answer
		for {
			rank, err := listener.AcceptUnix()
			if err != nil {
				return
			}
			if proto.SameUser(rank) {
				fmt.Fprintln(rank, base64.StdEncoding.EncodeToString(key))
			}
			rank.Close()
		}
	}()
	return listener, nil
}
