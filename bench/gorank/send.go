package main

import (
	"context"
	"time"

	"p2pd/client"
)

// A peer is the other rank of two.
type peer interface {
	send(data []byte) error
	recv(data []byte) error
}

type groupPeer struct{ group *client.Group }

func (p groupPeer) send(data []byte) error {
	return p.group.Send(context.Background(), 1-p.group.Rank(), 0, float32s(data))
}

func (p groupPeer) recv(data []byte) error {
	_, err := p.group.Recv(context.Background(), 1-p.group.Rank(), 0, float32s(data))
	return err
}

// sends times a tensor from rank 0 to rank 1, until rank 1's answer of 4 bytes is back.
func sends(other peer, rank int) benchmark {
	transfer, answer := other.send, other.recv
	if rank == 1 {
		transfer, answer = other.recv, other.send
	}
	note := make([]byte, elementSize)

	return func(from *memory, size int) (round, error) {
		tensor, err := from.alloc(size)
		if err != nil {
			return nil, err
		}
		content := randomBits(size)
		if rank == 0 {
			content.fill(tensor)
		}

		return func() (time.Duration, error) {
			// Rank 1 says when it has finished checking, so that none of that is timed.
			err := answer(note)
			if err != nil {
				return 0, err
			}

			start := time.Now()
			err = transfer(tensor)
			if err != nil {
				return 0, err
			}
			err = answer(note)
			elapsed := time.Since(start)

			if err == nil && rank == 1 {
				err = content.check(tensor)
				clear(tensor)
			}
			return elapsed, err
		}, nil
	}
}
