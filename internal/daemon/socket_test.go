package daemon_test

import (
	"bytes"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"p2pd/chunk"
	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/proto"
	"p2pd/internal/shm"
	. "p2pd/internal/testbed"
	"p2pd/internal/wire"
)

func TestMain(m *testing.M) { Main(m) }

// rawClient writes whatever a test tells it to.
type rawClient struct {
	t      *testing.T
	socket *net.UnixConn
	frames proto.Scanner
}

func dialRaw(t *testing.T, d *daemon.Daemon) *rawClient {
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: d.Socket()})
	Must(t, err)
	Must(t, socket.SetDeadline(time.Now().Add(time.Minute)))
	t.Cleanup(func() { socket.Close() })
	return &rawClient{t, socket, proto.Scanner{Read: socket.Read}}
}

func (c *rawClient) write(frame interface{ Append([]byte) []byte }, files ...*os.File) *rawClient {
	var rights []byte
	for _, file := range files {
		rights = append(rights, unix.UnixRights(int(file.Fd()))...)
	}
	_, _, _ = c.socket.WriteMsgUnix(frame.Append(nil), rights, nil)
	return c
}

func (c *rawClient) hello() *rawClient {
	return c.write(proto.Hello{Magic: proto.Magic, MinVersion: proto.MinVersion, MaxVersion: proto.MaxVersion})
}

func (c *rawClient) join() *rawClient {
	c.hello().write(proto.Join{Op: 1, Size: 1, Nonce: []byte(c.t.Name()[len(c.t.Name())-8:]), Name: c.t.Name()}).await(proto.KindJoined)
	return c
}

func (c *rawClient) await(want proto.Kind) string {
	c.t.Helper()
	for {
		kind, body, err := c.frames.Next()
		if Must(c.t, err); kind == want {
			return string(body)
		}
	}
}

type junk string

func (j junk) Append(to []byte) []byte { return append(to, j...) }

type rawFrame struct {
	kind proto.Kind
	body []byte
}

func (f rawFrame) Append(to []byte) []byte {
	return append(wire.Writer(to).Int(1+len(f.body)).U8(uint8(f.kind)), f.body...)
}

func memfd(t *testing.T, seals int) *os.File {
	fd, err := unix.MemfdCreate("test", unix.MFD_ALLOW_SEALING)
	Must(t, err)
	Must(t, unix.Ftruncate(fd, 4096))
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	Must(t, err)
	return os.NewFile(uintptr(fd), "memfd")
}

func TestAClientThatMisbehavesIsToldWhyAndHarmsNoOther(t *testing.T) {
	t.Parallel()
	cluster := Start(t, 1, daemon.Config{})
	g, ctx, data := cluster.Group("bystander", 0, 0), Context(t), Noise(1<<20, 1)
	sending := g[0].Isend(ctx, 1, 0, client.Tensor{Data: data})
	good, err := shm.Create(4096)
	Must(t, err)
	region := proto.Map{Region: 5, Size: 4096}
	sendFrom := func(offset, size int64) proto.Send {
		return proto.Send{Op: 2, Group: 1, Seq: 1, Size: size, Place: proto.Place{Where: proto.Shared, Region: 5, Offset: offset}}
	}
	recvInto := func(offset, size int64) proto.Recv {
		return proto.Recv{Op: 2, Group: 1, Size: size, Place: proto.Place{Where: proto.Shared, Region: 5, Offset: offset}}
	}
	bounce, err := shm.NewGrowing(proto.BounceSize)
	Must(t, err)
	defer bounce.Close()
	Must(t, bounce.Grow(8192))
	asBounce := proto.Map{Region: 5, Size: proto.BounceSize, Use: proto.UseBounce}
	for want, misbehave := range map[string]func(*rawClient){
		"outside the limit":   func(c *rawClient) { c.write(junk("GET / HTTP/1.1\r\n\r\n")) },
		"not p2pd's protocol": func(c *rawClient) { c.write(proto.Leave{}) },
		"no hello within":     func(c *rawClient) { c.write(junk("\x10\x00")) },
		"7 to 9, and the daemon 2 to 2: upgrade the daemon": func(c *rawClient) { c.write(proto.Hello{Magic: proto.Magic, MinVersion: 7, MaxVersion: 9}) },
		"is not a pidfd": func(c *rawClient) {
			c.write(proto.Hello{Magic: proto.Magic, MinVersion: proto.MinVersion, MaxVersion: proto.MaxVersion}, good)
		},
		"unknown frame":                      func(c *rawClient) { c.hello().write(proto.Arrived{}) },
		"truncated":                          func(c *rawClient) { c.hello().write(junk("\x01\x00\x00\x00\x06")) },
		"without its descriptor":             func(c *rawClient) { c.hello().write(region) },
		"not a memfd":                        func(c *rawClient) { c.join().write(region, os.Stdin) },
		"not sealed":                         func(c *rawClient) { c.join().write(region, memfd(c.t, 0)) },
		"is sparse":                          func(c *rawClient) { c.join().write(region, memfd(c.t, unix.F_SEAL_SHRINK)) },
		"4096 bytes, not 8192":               func(c *rawClient) { c.join().write(proto.Map{Size: 8192}, good) },
		"offset 4000 are outside":            func(c *rawClient) { c.join().write(region, good).write(sendFrom(4000, 100)) },
		"offset -1 are outside":              func(c *rawClient) { c.join().write(region, good).write(sendFrom(-1, 100)) },
		"unknown or in use":                  func(c *rawClient) { c.join().write(region, good).write(sendFrom(0, 100)).write(proto.Unmap{Region: 5}) },
		"cannot have been delivered":         func(c *rawClient) { c.join().write(proto.Recv{Op: 2, Group: 1}).write(proto.Delivered{Op: 2}) },
		"4097 bytes at offset 0 are outside": func(c *rawClient) { c.join().write(region, good).write(recvInto(0, 4097)) },
		"names -1 bytes":                     func(c *rawClient) { c.join().write(region, good).write(recvInto(0, -1)) },
		"region 5 is unknown or in use":      func(c *rawClient) { c.join().write(region, good).write(recvInto(0, 100)).write(proto.Unmap{Region: 5}) },
		"with 4097 of description": func(c *rawClient) {
			f := recvInto(0, 100)
			f.Meta = make([]byte, proto.MaxNamedDescription+1)
			c.join().write(region, good).write(f)
		},
		"with 65537 of description": func(c *rawClient) {
			c.join().write(proto.Send{Op: 2, Group: 1, Seq: 1, Meta: make([]byte, proto.MaxShortDescription+1)})
		},
		"offset 8000 are outside": func(c *rawClient) { c.join().write(asBounce, bounce.File).write(sendFrom(8000, 200)) },
		"has one bounce buffer":   func(c *rawClient) { c.join().write(proto.Map{Size: 4096, Use: proto.UseBounce}, good) },
		"100 bytes at offset 0 are outside": func(c *rawClient) {
			c.join().write(proto.Map{Region: 5, Size: proto.BounceSize, Use: proto.UseSendStaging}, bounce.File).write(sendFrom(0, 100))
		},
		"6 is not a use": func(c *rawClient) { c.join().write(proto.Map{Size: 4096, Use: 6}, good) },
		"that no frame uses": func(c *rawClient) {
			c.join().write(proto.Leave{}, good, good, good, good, good).write(proto.Leave{}, good, good, good, good, good)
		},
	} {
		t.Run(want, func(t *testing.T) {
			c := dialRaw(t, cluster.Daemons[0])
			if misbehave(c); !strings.Contains(c.await(proto.KindFatal), want) {
				t.Fatal("the reason differs")
			}
		})
	}
	got, err := g[1].Recv(ctx, 0, 0)
	Must(t, err)
	if _, err := sending.Wait(); err != nil || !bytes.Equal(got.Tensors[0].Data, data) {
		t.Fatalf("the bystander's transfer was harmed: %v", err)
	}
}

func TestStagingIsUsedOnlyAsFarAsItsClientHasAllocatedIt(t *testing.T) {
	t.Parallel()
	const size = 256 << 10
	c := dialRaw(t, Start(t, 1, daemon.Config{Chunks: chunk.Limits{Min: size / 4, Max: size / 2}}).Daemons[0]).join()
	var files []*os.File
	for _, use := range []proto.Use{proto.UseSendStaging, proto.UseRecvStaging} {
		file := memfd(t, unix.F_SEAL_SHRINK)
		defer file.Close()
		Must(t, file.Truncate(proto.StagingSize))
		Must(t, unix.Fallocate(int(file.Fd()), 0, 0, size/2))
		c.write(proto.Map{Region: uint64(use), Size: proto.StagingSize, Use: use}, file)
		files = append(files, file)
	}
	staged := proto.Place{Where: proto.Staged}
	c.write(proto.Send{Op: 2, Group: 1, Seq: 1, Size: size, Place: staged}).write(proto.Recv{Op: 3, Group: 1})
	for arrived := false; !arrived; {
		kind, body, err := c.frames.Next()
		Must(t, err)
		var f proto.Stage
		switch r := wire.NewReader(body); kind {
		case proto.KindMatched:
			c.write(proto.Accept{Op: 3, Place: staged})
		case proto.KindStage:
			f.Parse(&r)
			c.write(proto.Copied{Op: f.Op, Ticket: f.Ticket + int64(len(f.Copies)) - 1})
		}
		arrived = kind == proto.KindArrived
	}
	for _, file := range files {
		if allocated, err := shm.Allocated(file); allocated != size/2 || err != nil {
			t.Errorf("%d bytes are allocated, and %v", allocated, err)
		}
	}
}

func TestClientsTogetherCannotUseUpTheDaemonsMappings(t *testing.T) {
	cluster := Start(t, 1, daemon.Config{})
	var c *rawClient
	var welcome proto.Welcome
	allowed := 0
	for range 100 {
		c = dialRaw(t, cluster.Daemons[0]).hello()
		r := wire.NewReader([]byte(c.await(proto.KindWelcome)))
		welcome.Parse(&r)
		allowed += welcome.Regions
	}
	file, err := shm.Create(4096)
	Must(t, err)
	defer file.Close()
	for region := range uint64(welcome.Regions + 1) {
		c.write(proto.Map{Region: region, Size: 4096}, file)
	}
	if reason := c.await(proto.KindFatal); allowed > 30_000 || !strings.Contains(reason, "more regions than it was allowed") {
		t.Fatalf("%d regions were allowed; one more: %s", allowed, reason)
	}
}

func TestAClientThatNeverReadsIsDropped(t *testing.T) {
	cluster := Start(t, 1, daemon.Config{})
	c := dialRaw(t, cluster.Daemons[0]).join()
	for op := uint64(2); op < 3000; op += 2 {
		_, _ = c.socket.Write(proto.Recv{Op: op, Group: 1}.Append(proto.Send{Op: op + 1, Group: 1, Seq: op, Meta: make([]byte, proto.MaxShortDescription)}.Append(nil)))
	}
	cluster.AwaitStatus(0, "its rank to be given up", func(s client.Status) bool { return len(s.Groups) == 0 })
}

func TestASocketIsPrivateAndNeverTakenFromALiveDaemon(t *testing.T) {
	stale := SocketPath(t)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: stale})
	Must(t, err)
	listener.SetUnlinkOnClose(false)
	Must(t, listener.Close())
	cluster := Start(t, 0, daemon.Config{})
	cluster.Add(func(c *daemon.Config) { c.Socket = stale })
	if info, err := os.Stat(stale); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatal(info.Mode(), err)
	}
	_, err = daemon.Start(daemon.Config{Name: "second", Socket: stale})
	Fails(t, err, nil, "another daemon is serving it")
	cluster.Connect(0)

	file := SocketPath(t)
	Must(t, os.WriteFile(file, []byte("precious"), 0o600))
	_, err = daemon.Start(daemon.Config{Name: "third", Socket: file})
	Fails(t, err, nil, "not a socket")
}
