package main

import (
	"context"
	"time"

	"p2pd/client"
)

// allReduces times a sum of float32, in place.
func allReduces(group *client.Group) benchmark {
	ctx := context.Background()

	return func(from *memory, size int) (round, error) {
		data, err := from.alloc(size)
		if err != nil {
			return nil, err
		}
		tensor := float32s(data)
		own := addends(size, group.Rank(), group.Rank()+1)
		sum := addends(size, 0, group.Size())

		return func() (time.Duration, error) {
			own.fill(data)
			err := group.Barrier(ctx)
			if err != nil {
				return 0, err
			}

			start := time.Now()
			err = group.AllReduce(ctx, tensor, tensor, client.Sum)
			elapsed := time.Since(start)
			if err != nil {
				return 0, err
			}

			// No rank's check may slow another's round.
			err = group.Barrier(ctx)
			if err != nil {
				return 0, err
			}
			return elapsed, sum.check(data)
		}, nil
	}
}
