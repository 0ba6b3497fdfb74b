package fdio

import "sync"

// Buffer holds one sealed record, or sixteen of TLS, and a frame or two: enough to batch system calls, and small enough to stay in cache.
type Buffer [260 << 10]byte

// Sockets share buffers, and hold one only while it has bytes in it. So the few in use stay in cache, however many sockets there are.
var buffers = sync.Pool{New: func() any { return new(Buffer) }}

// NewBuffer returns a buffer with anything in it.
func NewBuffer() *Buffer {
	b, _ := buffers.Get().(*Buffer)
	return b
}

// Free gives a buffer back, unless it is nil.
func (b *Buffer) Free() {
	if b != nil {
		buffers.Put(b)
	}
}

// ReadBuffer waits for at least one byte, and returns it in a buffer that the caller must free.
func (c *Conn) ReadBuffer() (*Buffer, int, error) {
	c.in.pooled = nil
	n, err := c.read(c.in.attemptPooled)
	return c.in.pooled, n, err
}

func (c *call) tryPooled(fd uintptr) bool {
	b := NewBuffer()
	c.prepare(nil, b[:], 0)
	ready := c.try(fd)
	if !ready {
		b.Free()
		c.memory, c.vector.Base = nil, nil
		return false
	}
	c.pooled = b
	return true
}
