package ring

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"time"
)

// chanBell is one end of a socket that holds one bell.
type chanBell struct{ own, other chan struct{} }

func (b chanBell) Ring() {
	select {
	case b.other <- struct{}{}:
	default:
	}
}

func (b chanBell) Await() error {
	_, open := <-b.own
	if !open {
		return io.EOF
	}
	return nil
}

func pair() (client, daemon *Conn) {
	memory := make([]byte, Size)
	a, b := make(chan struct{}, 1), make(chan struct{}, 1)
	return New(memory, Client, chanBell{a, b}), New(memory, Daemon, chanBell{b, a})
}

// A bell that is lost leaves this test waiting.
func TestBytesCrossBothWaysInOrderWhateverTheSizes(t *testing.T) {
	client, daemon := pair()
	sent := make([]byte, 64*Capacity)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)

	results := make(chan []byte)
	for seed, end := range []*Conn{client, daemon} {
		go func() {
			random := rand.New(rand.NewPCG(uint64(seed), 0))
			for rest := sent; len(rest) > 0; {
				n, _ := end.Write(rest[:min(len(rest), 1+random.IntN(3*Capacity)>>random.IntN(16))])
				rest = rest[n:]
			}
		}()
		go func() {
			got := make([]byte, len(sent))
			_, _ = io.ReadFull(end, got)
			results <- got
			_, _ = end.Read(make([]byte, 1)) // the writer needs it to hear bells
		}()
	}
	for range 2 {
		if !bytes.Equal(<-results, sent) {
			t.Fatal("the bytes have changed")
		}
	}
	for _, end := range []*Conn{client, daemon} {
		end.Stop()
	}
	client.bell.Ring()
	daemon.bell.Ring()
}

func TestAReaderThatIsStoppedGetsWhatHadComeAndEndsThoughMoreComes(t *testing.T) {
	client, daemon := pair()
	full := make([]byte, Capacity)
	_, _ = client.TryWrite(full)
	daemon.Stop()

	total := 0
	for {
		n, err := daemon.Read(make([]byte, 1000))
		total += n
		if err != nil || total > Capacity {
			break
		}
		_, _ = client.TryWrite(full)
	}
	if total != Capacity {
		t.Fatalf("it read %d bytes", total)
	}
}

func TestADeadlineEndsAWriteThatNobodyReads(t *testing.T) {
	_, daemon := pair()
	go daemon.SetWriteDeadline(time.Now())
	n, err := daemon.Write(make([]byte, Capacity+1))
	if n != Capacity || !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatal(n, err)
	}
}
