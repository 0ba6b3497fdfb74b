package client_test

import (
	"context"
	"errors"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

func expectCulprit(t *testing.T, err, kind error, rank int, node string) {
	t.Helper()
	var found *client.Error
	if !errors.Is(err, kind) || !errors.As(err, &found) {
		t.Fatalf("the error is %v, want %v", err, kind)
	}
	if found.Rank != rank || found.Node != node {
		t.Errorf("%v: it names rank %d and node %q, want %d and %q", err, found.Rank, found.Node, rank, node)
	}
}

func TestErrorsNameTheRankAndTheNodeAtFault(t *testing.T) {
	t.Parallel()
	groups := Start(t, 2, daemon.Config{}).Group("job", 0, 1)
	a, b, nodes := groups[0], groups[1], groups[0].Nodes()
	ctx := t.Context()

	expectCulprit(t, a.Send(ctx, 5, 0, client.Tensor{}), client.ErrInvalid, -1, "")
	expectCulprit(t, a.Barrier(briefly(t)), context.DeadlineExceeded, 1, nodes[1])

	sent := a.Isend(ctx, 1, 0, client.Tensor{Data: make([]byte, 4)})
	_, err := b.Recv(ctx, 0, 0, client.Tensor{Data: make([]byte, 5)})
	expectCulprit(t, err, client.ErrMismatch, 0, nodes[0])
	expectCulprit(t, failure(sent), client.ErrMismatch, 1, nodes[1])

	Must(t, b.Close())
	_, err = a.Recv(ctx, client.AnySource, 0)
	expectCulprit(t, err, client.ErrPeerLost, 1, nodes[1])
}
