package main

import (
	"errors"
	"net"
	"testing"
)

// testSize is more than a tile, and no multiple of a piece.
const testSize = 5<<20 + 12

// probePair returns the two ends of a probe whose links are pipes.
func probePair(t *testing.T, mode string) (ends [2]probe) {
	for range probeLinks {
		dialled, accepted := net.Pipe()
		t.Cleanup(func() { dialled.Close() })
		for rank, conn := range []net.Conn{dialled, accepted} {
			link, err := newLink(mode, conn, rank)
			if err != nil {
				t.Fatal(err)
			}
			ends[rank] = append(ends[rank], link)
		}
	}
	return ends
}

// sendOnce runs a round on both ranks, and returns what either found wrong.
func sendOnce(sender, receiver peer) error {
	results := make(chan error)
	for rank, other := range []peer{sender, receiver} {
		go func() {
			next, err := sends(other, rank)(&memory{}, testSize)
			if err == nil {
				_, err = next()
			}
			results <- err
		}()
	}
	return errors.Join(<-results, <-results)
}

func TestTheProbeDeliversATensorInEveryMode(t *testing.T) {
	for _, mode := range []string{"plain", "tls", "records"} {
		ends := probePair(t, mode)
		err := sendOnce(ends[0], ends[1])
		if err != nil {
			t.Errorf("%s: %v", mode, err)
		}
	}
}

// A damaging peer flips the last bit of what it receives.
type damaging struct{ peer }

func (d damaging) recv(data []byte) error {
	err := d.peer.recv(data)
	data[len(data)-1] ^= 1
	return err
}

func TestARoundFailsIfOneBitIsWrong(t *testing.T) {
	ends := probePair(t, "plain")
	err := sendOnce(ends[0], damaging{ends[1]})
	if !errors.Is(err, errWrongData) {
		t.Fatalf("got %v, want %v", err, errWrongData)
	}
}
