package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/lifeline"
	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

// welcomeTimeout is far longer than a daemon that is not frozen needs.
const welcomeTimeout = 10 * time.Second

// Option changes how [Connect] works.
type Option func(*options)

type options struct {
	socket   string
	observer bool
}

// AsObserver keeps the connection from holding a job's own daemon open once the job has ended.
func AsObserver() Option { return func(o *options) { o.observer = true } }

// WithSocket names the daemon's socket, in place of P2PD_SOCKET and the usual places.
func WithSocket(path string) Option { return func(o *options) { o.socket = path } }

// Connect attaches to the daemon: at P2PD_SOCKET if that is set, and otherwise at the user's own socket or the system's.
func Connect(ctx context.Context, opts ...Option) (*Daemon, error) {
	var o options
	for _, opt := range opts {
		opt(&o)
	}
	c, err := find(ctx, cmp.Or(o.socket, os.Getenv("P2PD_SOCKET")))
	if err != nil {
		return nil, &failure{errors.Join(ErrDaemon, ctx.Err()), err.Error()}
	}
	if err := c.greet(ctx); err != nil {
		return nil, &failure{errors.Join(ErrDaemon, ctx.Err()), fmt.Sprintf("the daemon at %s did not accept this client: %v", c.path, err)}
	}
	d := &Daemon{
		path: c.path, node: c.welcome.Node, ended: make(chan struct{}),
		ops: map[uint64]*operation{}, groups: map[uint64]*Group{}, regions: map[*Shared]bool{}, staging: map[proto.Use]stagingArea{},
	}
	d.adopt(c)
	if o.observer {
		d.write(proto.Observe{Only: true})
	}
	go d.read()
	return d, nil
}

// connection is a socket to the daemon, and once that has answered, what it said.
type connection struct {
	*net.UnixConn
	path    string
	frames  proto.Scanner
	welcome proto.Welcome
}

func (d *Daemon) adopt(c *connection) {
	d.socket.Store(c)
	d.maxRegions = c.welcome.Regions
}

func find(ctx context.Context, named string) (*connection, error) {
	paths := []string{named}
	if named == "" {
		paths = append(proto.UserSockets(), proto.SystemSocket)
	}
	for _, path := range paths {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
		socket, _ := conn.(*net.UnixConn)
		own := named == "" && path != proto.SystemSocket || strings.HasPrefix(path, "@")
		switch {
		case err == nil && own && !proto.SameUser(socket): // anyone can make a folder in /tmp, or take an abstract name
			socket.Close()
		case err == nil:
			if !strings.HasPrefix(path, "@") {
				path, _ = filepath.Abs(path) // for when it must connect again
			}
			return &connection{UnixConn: socket, path: path, frames: proto.Scanner{Read: socket.Read}}, nil
		case errors.Is(err, fs.ErrPermission) && !own:
			return nil, fmt.Errorf("permission denied at %s: this user must be in the socket's group, usually %q", path, proto.SystemGroup)
		case !own && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ECONNREFUSED):
			return nil, err
		}
	}
	hint := ""
	if named == "" {
		hint = proto.JobHint()
	}
	return nil, fmt.Errorf("no p2pd daemon is listening at %s: start one with `p2pd serve`, or set P2PD_SOCKET to its socket%s",
		strings.Join(paths, " or "), hint)
}

// refusal is the daemon's answer to a hello that it will not have.
type refusal string

// Error adds the advice that a daemon of socket protocol 1 does not give.
func (r refusal) Error() string {
	if strings.HasSuffix(string(r), "and the daemon 1 to 1") {
		return string(r) + ": upgrade the daemon"
	}
	return string(r)
}

// greet closes a connection that it cannot use.
func (c *connection) greet(ctx context.Context) (err error) {
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	ctx, cancel := awake.WithTimeout(ctx, welcomeTimeout)
	defer cancel()
	disarm := context.AfterFunc(ctx, func() { c.Close() })
	hello := proto.Hello{Magic: proto.Magic, MinVersion: proto.MinVersion, MaxVersion: proto.MaxVersion}
	writeErr := lifeline.Send(c.UnixConn, hello.Append(nil))
	kind, body, err := c.frames.Next()
	if !disarm() {
		return errors.New("it does not answer")
	}
	r := wire.NewReader(body)
	switch {
	case err != nil:
		return cmp.Or(writeErr, err)
	case kind == proto.KindFatal:
		return refusal(r.Text())
	case kind != proto.KindWelcome:
		return errors.New("it does not speak p2pd's protocol")
	}
	c.welcome.Parse(&r)
	return r.Err()
}
