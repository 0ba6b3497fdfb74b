package relay

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func connection(t testing.TB) (near, far *net.TCPConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer listener.Close()
	near, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	must(t, err)
	far, err = listener.AcceptTCP()
	must(t, err)
	t.Cleanup(func() { near.Close(); far.Close() })
	return near, far
}

// circuit returns the two ends, and a channel that is closed when Forward has returned.
func circuit(t testing.TB, forwarded *atomic.Int64) (a, b *net.TCPConn, ended chan struct{}) {
	a, first := connection(t)
	second, b := connection(t)
	ended = make(chan struct{})
	go func() {
		Forward(first, second, forwarded)
		close(ended)
	}()
	return a, b, ended
}

func TestAStalledDirectionHoldsBackItsSenderAndNothingElse(t *testing.T) {
	var forwarded atomic.Int64
	a, b, ended := circuit(t, &forwarded)
	data := make([]byte, 48<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)

	must(t, a.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
	written, err := a.Write(data)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("%d bytes were taken with nobody reading: %v", written, err)
	}

	_, err = b.Write([]byte("back"))
	must(t, err)
	_, err = io.ReadFull(a, make([]byte, 4))
	must(t, err)

	must(t, a.Close())
	arrived, err := io.ReadAll(b)
	must(t, err)
	<-ended
	if !bytes.Equal(arrived, data[:written]) || forwarded.Load() != int64(written+4) {
		t.Fatalf("of %d bytes, %d arrived and %d were counted, or they differ", written, len(arrived), forwarded.Load())
	}
}

func TestAResetLegEndsACircuitThatIsFull(t *testing.T) {
	a, b, ended := circuit(t, new(atomic.Int64))
	must(t, a.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
	_, _ = a.Write(make([]byte, 48<<20))
	must(t, b.Close())
	<-ended
}

func BenchmarkForward(b *testing.B) {
	from, to, _ := circuit(b, new(atomic.Int64))
	out, in := make([]byte, 1<<20), make([]byte, 1<<20)
	go func() {
		for err := error(nil); err == nil; {
			_, err = from.Write(out)
		}
	}()
	b.SetBytes(int64(len(in)))
	for b.Loop() {
		_, err := io.ReadFull(to, in)
		must(b, err)
	}
}
