//go:build !race

// The race detector makes this several times as slow.

package client_test

import (
	"slices"
	"testing"

	. "p2pd/internal/testbed"
)

func TestABatchOfHalfAMillionTensorsArrives(t *testing.T) {
	t.Parallel()
	_, a, b := pair(t)
	sent, _ := numbered(500_000)
	sending := a.Isend(Context(t), 1, 0, sent...)
	got := wait(t, b.Irecv(Context(t), 0, 0)).Tensors
	wait(t, sending)
	if !slices.EqualFunc(got, sent, sameTensor) {
		t.Fatal("the batch arrived changed")
	}
}
