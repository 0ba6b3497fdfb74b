package client_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"os"
	"path/filepath"
	"sync"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/keyfile"
)

// Rank 0 sends a tensor to rank 1. In a job, each rank is a process that attaches to its own node's daemon.
func Example() {
	socket, stop := serve()
	defer stop()
	var ranks sync.WaitGroup
	for rank := range 2 {
		ranks.Go(func() {
			if err := train(context.Background(), socket, rank); err != nil {
				log.Panic(err)
			}
		})
	}
	ranks.Wait()
	// Output: uint8 [2 2] [1 2 3 4]
}

func train(ctx context.Context, socket string, rank int) error {
	d, err := client.Connect(ctx, client.WithSocket(socket)) // with no option, it looks in the usual places
	if err != nil {
		return err
	}
	defer d.Close()
	group, err := d.Group(ctx, "job-7", rank, 2)
	if err != nil {
		return err
	}
	const tag = 3
	if rank == 0 {
		return group.Send(ctx, 1, tag, client.Tensor{DType: "uint8", Shape: []int64{2, 2}, Data: []byte{1, 2, 3, 4}})
	}
	message, err := group.Recv(ctx, 0, tag)
	if err != nil {
		return err
	}
	tensor := message.Tensors[0]
	fmt.Printf("%s %v %v\n", tensor.DType, tensor.Shape, tensor.Data)
	return nil
}

// serve stands in for `p2pd serve`.
func serve() (socket string, stop func()) {
	folder, err := os.MkdirTemp("", "p2pd")
	if err != nil {
		log.Panic(err)
	}
	d, err := daemon.Start(daemon.Config{
		Name: "a", Socket: filepath.Join(folder, "socket"), Keys: [][]byte{keyfile.NewKey()}, Bind: netip.MustParseAddr("127.0.0.1"),
	})
	if err != nil {
		log.Panic(err)
	}
	return d.Socket(), func() {
		d.Close()
		_ = os.RemoveAll(folder)
	}
}
