package main

import (
	"context"
	"slices"
	"time"

	"p2pd/client"
)

const (
	floodMessageSize = 256 // costs.py has the same
	floodTag         = 0
	allSentTag       = 1
)

// floods times a tensor from rank 0 to rank 1 as small messages. All are in flight before the first receive is posted.
func floods(group *client.Group) benchmark {
	return func(from *memory, size int) (round, error) {
		tensor, err := from.alloc(size)
		if err != nil {
			return nil, err
		}
		content := randomBits(size)

		if group.Rank() == 0 {
			content.fill(tensor)
			return func() (time.Duration, error) {
				start := time.Now()
				err := sendFlood(group, tensor)
				return time.Since(start), err
			}, nil
		}

		return func() (time.Duration, error) {
			clear(tensor)
			start := time.Now()
			err := receiveFlood(group, tensor)
			if err != nil {
				return 0, err
			}
			return time.Since(start), content.check(tensor)
		}, nil
	}
}

func sendFlood(group *client.Group, tensor []byte) error {
	ctx := context.Background()
	var sends []*client.Future
	for message := range slices.Chunk(tensor, floodMessageSize) {
		sends = append(sends, group.Isend(ctx, 1, floodTag, float32s(message)))
	}
	sends = append(sends, group.Isend(ctx, 1, allSentTag, client.Tensor{}))
	return waitForAll(sends)
}

func receiveFlood(group *client.Group, tensor []byte) error {
	ctx := context.Background()
	_, err := group.Recv(ctx, 0, allSentTag)
	if err != nil {
		return err
	}

	var receives []*client.Future
	for message := range slices.Chunk(tensor, floodMessageSize) {
		receives = append(receives, group.Irecv(ctx, 0, floodTag, float32s(message)))
	}
	return waitForAll(receives)
}

func waitForAll(futures []*client.Future) error {
	for _, future := range futures {
		_, err := future.Wait()
		if err != nil {
			return err
		}
	}
	return nil
}
