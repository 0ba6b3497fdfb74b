package client_test

import (
	"context"
	"fmt"
	"log"

	"p2pd/client"
)

// This is rank 1 of two. It needs a daemon, and a rank 0 that sends.
func Example() {
	ctx := context.Background()
	daemon, err := client.Connect(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer daemon.Close()
	group, err := daemon.Group(ctx, "job-7", 1, 2)
	if err != nil {
		log.Panic(err)
	}
	message, err := group.Recv(ctx, 0, 3)
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(message.Tensors[0].DType, message.Tensors[0].Shape)
}
