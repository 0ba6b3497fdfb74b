package fetch

import "p2pd/internal/fifo"

// queue is pieces that are to be asked for.
type queue struct {
	fresh   []int           // in rising order
	retries fifo.Queue[int] // These go first, since followers may be waiting for them.
}

func (q *queue) isEmpty() bool { return q.retries.Len()+len(q.fresh) == 0 }

// add takes a piece that comes out of order for a retry.
func (q *queue) add(piece int) {
	if len(q.fresh) > 0 && piece < q.fresh[len(q.fresh)-1] {
		q.retries.Push(piece)
	} else {
		q.fresh = append(q.fresh, piece)
	}
}

func (q *queue) first() int {
	if q.retries.Len() > 0 {
		return *q.retries.At(0)
	}
	return q.fresh[0]
}

func (q *queue) dropFirst() {
	if q.retries.Len() > 0 {
		q.retries.Pop()
	} else {
		q.fresh = q.fresh[1:]
	}
}
