package daemon_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/proto"
	"p2pd/internal/ring"
	"p2pd/internal/shm"
	. "p2pd/internal/testbed"
)

// The offsets of words in the rings' headers, as docs/socket-protocol.md has them.
const (
	writtenByClient = 0
	readByClient    = 256 + 64
	headerWords     = 8
)

// ringClient is a rawClient whose frames go through rings.
type ringClient struct {
	*rawClient
	file   *os.File
	memory []byte
	conn   *ring.Conn
}

func (c *rawClient) helloWith(rings *os.File) {
	pidfd, err := unix.PidfdOpen(os.Getpid(), 0)
	if err != nil {
		c.t.Skip(err)
	}
	alive := os.NewFile(uintptr(pidfd), "lifeline")
	defer alive.Close()
	c.write(proto.Hello{Magic: proto.Magic, MinVersion: proto.MinVersion, MaxVersion: proto.MaxVersion}, alive, rings)
}

func dialRings(t *testing.T, d *daemon.Daemon) *ringClient {
	file, err := shm.Create(ring.Size)
	Must(t, err)
	memory, err := shm.Map(file, ring.Size)
	Must(t, err)
	t.Cleanup(func() {
		shm.Unmap(memory)
		file.Close()
	})

	c := &ringClient{rawClient: dialRaw(t, d), file: file, memory: memory}
	c.conn = ring.New(memory, ring.Client, c)
	c.frames.Read = c.conn.Read
	c.helloWith(file)
	c.await(proto.KindWelcome)
	return c
}

func (c *ringClient) Ring() { c.write(junk("\x00")) }

func (c *ringClient) Await() error {
	_, err := c.socket.Read(make([]byte, 64))
	return err
}

func (c *ringClient) post(frame interface{ Append([]byte) []byte }) {
	_, err := c.conn.Write(frame.Append(nil))
	Must(c.t, err)
}

func (c *ringClient) store(offset int, value uint64) {
	binary.LittleEndian.PutUint64(c.memory[offset:], value)
	c.Ring()
}

// awaitEnd fails at the socket's deadline. A daemon that closes with bells unread resets the connection.
func (c *ringClient) awaitEnd() {
	c.t.Helper()
	_, err := io.Copy(io.Discard, c.socket)
	if os.IsTimeout(err) {
		c.t.Fatal("the daemon has not dropped the client")
	}
}

func TestAClientThatMisusesItsRingsIsDroppedAndHarmsNoOther(t *testing.T) {
	t.Parallel()
	cluster := Start(t, 1, daemon.Config{})
	d := cluster.Daemons[0]
	g, ctx, data := cluster.Group("bystander", 0, 0), Context(t), Noise(1<<20, 1)
	sending := g[0].Isend(ctx, 1, 0, client.Tensor{Data: data})

	for want, misbehave := range map[string]func(*ringClient){
		"impossible position":    func(c *ringClient) { c.store(writtenByClient, ring.Capacity+1) },
		"without its descriptor": func(c *ringClient) { c.post(proto.Map{Region: 5, Size: 4096}) },
		"outside the limit":      func(c *ringClient) { c.post(junk("GET / HTTP/1.1\r\n\r\n")) },
	} {
		c := dialRings(t, d)
		misbehave(c)
		if reason := c.await(proto.KindFatal); !strings.Contains(reason, want) {
			t.Errorf("got %q, want %q", reason, want)
		}
	}

	small := dialRaw(t, d)
	small.helloWith(memfd(t, unix.F_SEAL_SHRINK))
	if reason := small.await(proto.KindFatal); !strings.Contains(reason, "its rings cannot be used") {
		t.Errorf("rings of one page were refused with %q", reason)
	}

	// These leave the daemon no way to say why.
	ahead := dialRings(t, d)
	ahead.store(readByClient, 1<<40)
	ahead.post(proto.Cancel{Op: 9, Code: proto.Cancelled})
	ahead.awaitEnd()

	if shm.TrapHoles() == nil {
		punched := dialRings(t, d)
		Must(t, unix.Fallocate(int(punched.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, ring.Size))
		punched.Ring()
		punched.awaitEnd()
	}

	random := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		c := dialRings(t, d)
		for op := range uint64(8) {
			_, _ = c.conn.TryWrite(proto.Cancel{Op: op, Code: proto.Cancelled}.Append(nil))
			c.store(64*random.IntN(headerWords), random.Uint64()>>random.IntN(64))
		}
		Must(t, c.socket.CloseWrite())
		c.awaitEnd()
	}

	got := make([]byte, len(data))
	_, err := g[1].Recv(ctx, 0, 0, client.Tensor{Data: got})
	Must(t, err)
	_, err = sending.Wait()
	Must(t, err)
	if !bytes.Equal(got, data) {
		t.Fatal("the bystander's message has changed")
	}
}

func TestRepliesThatOverflowTheRingAllArriveInOrder(t *testing.T) {
	t.Parallel()
	c := dialRings(t, Start(t, 1, daemon.Config{}).Daemons[0])

	// Each is answered with a done. Nothing is read until the daemon has taken them all.
	const requests = ring.Capacity / 2
	for op := range uint64(requests) {
		frame := proto.Cancel{Op: op, Code: proto.Cancelled}.Append(nil)
		for len(frame) > 0 {
			n, err := c.conn.TryWrite(frame)
			Must(t, err)
			frame = frame[n:]
		}
	}
	for op := range uint64(requests) {
		done := c.await(proto.KindDone)
		if got := binary.LittleEndian.Uint64([]byte(done)); got != op {
			t.Fatalf("reply %d is for operation %d", op, got)
		}
	}
}
