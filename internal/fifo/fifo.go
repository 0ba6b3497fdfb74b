// Package fifo is a queue that stops allocating once it has reached its working size.
package fifo

// Queue is a first-in, first-out ring. The zero value is empty.
type Queue[T any] struct {
	ring       []T
	head, size int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.size }

// At returns the i-th oldest item, valid until the next Push.
func (q *Queue[T]) At(i int) *T { return &q.ring[(q.head+i)%len(q.ring)] }

// Push adds v as the newest item.
func (q *Queue[T]) Push(v T) {
	if q.size == len(q.ring) {
		grown := make([]T, max(4, 2*q.size))
		copy(grown[copy(grown, q.ring[q.head:]):], q.ring[:q.head])
		q.ring, q.head = grown, 0
	}
	q.size++
	*q.At(q.size - 1) = v
}

// Pop removes and returns the oldest item.
func (q *Queue[T]) Pop() T {
	var zero T
	v := q.ring[q.head]
	q.ring[q.head] = zero
	q.head, q.size = (q.head+1)%len(q.ring), q.size-1
	return v
}
