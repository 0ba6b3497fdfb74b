package link

// Sealed records, which an encrypted TCP data link carries once TLS has authenticated it. crypto/tls copies every
// byte twice more at each end, in records of 16 KiB. These are sealed straight from lent memory, and opened straight into it.
// docs/wire-protocol.md has the construction.

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"p2pd/internal/fdio"
	"p2pd/internal/stripe"
)

const (
	// maxRecord is the most plain text in a record. With the frames around it, one fills an fdio.Buffer.
	maxRecord = 256 << 10

	recordHeaderSize = 4
	recordTagSize    = 16
	recordOverhead   = recordHeaderSize + recordTagSize

	// recordsPerKey holds a key to 16 GiB. RFC 8446, 5.5 allows AES-GCM some twenty times that.
	recordsPerKey = 1 << 16

	exporterLabel = "EXPORTER-p2pd-records"
	secretSize    = 32
	aesKeySize    = 16
)

var errForged = fmt.Errorf("%w, or somebody tampered with it", errCorrupt)

// recordKey is the key of one direction of one link. Both ends step it once for each record, so it is never sent.
type recordKey struct {
	secret []byte
	aead   cipher.AEAD
	used   uint32 // records under this key
	nonce  [12]byte
}

// next readies aead and nonce for the next record.
func (k *recordKey) next() error {
	if k.aead == nil || k.used == recordsPerKey {
		err := k.change()
		if err != nil {
			return err
		}
	}
	binary.LittleEndian.PutUint32(k.nonce[:], k.used)
	k.used++
	return nil
}

// change derives a key and the next secret from the present secret.
func (k *recordKey) change() error {
	derived, err := hkdf.Expand(sha256.New, k.secret, "p2pd record key", aesKeySize+secretSize)
	if err != nil {
		return err
	}
	block, err := aes.NewCipher(derived[:aesKeySize])
	if err != nil {
		return err
	}
	k.secret, k.used = derived[aesKeySize:], 0
	k.aead, err = cipher.NewGCM(block)
	return err
}

// seal appends a record of 1 to maxRecord bytes.
func (k *recordKey) seal(to, text []byte) ([]byte, error) {
	err := k.next()
	if err != nil {
		return to, err
	}
	to = binary.LittleEndian.AppendUint32(to, uint32(len(text)))
	return k.aead.Seal(to, k.nonce[:], text, to[len(to)-recordHeaderSize:]), nil
}

// open writes a whole record's text at the start of memory. If it fails, as many bytes there may have been overwritten.
func (k *recordKey) open(memory, record []byte) error {
	err := k.next()
	if err != nil {
		return err
	}
	_, err = k.aead.Open(memory[:0], k.nonce[:], record[recordHeaderSize:], record[:recordHeaderSize])
	if err != nil {
		return errForged
	}
	return nil
}

// firstRecord returns the record at the start of p, or nil if it is not all there.
func firstRecord(p []byte) ([]byte, error) {
	if len(p) < recordHeaderSize {
		return nil, nil
	}
	length := binary.LittleEndian.Uint32(p)
	if length == 0 || length > maxRecord {
		return nil, fmt.Errorf("%w: a record claims to have %d bytes", errForged, length)
	}
	if len(p) < int(length)+recordOverhead {
		return nil, nil
	}
	return p[:length+recordOverhead], nil
}

// recordConn is sealed records over TCP. After any error it must be closed.
type recordConn struct {
	tcp     *tcpConn
	out, in recordKey

	buffer *fdio.Buffer // nil unless opened or sealed is in it
	opened []byte       // verified, and not yet read
	sealed []byte       // received, and not yet opened
}

// newRecordConn takes over from TLS, with a secret for each direction from its exporter.
func newRecordConn(secure *tlsConn, dialled bool) (*recordConn, error) {
	state := secure.tls.ConnectionState()
	secrets, err := state.ExportKeyingMaterial(exporterLabel, nil, 2*secretSize)
	if err != nil {
		return nil, err
	}
	diallers, acceptors := recordKey{secret: secrets[:secretSize]}, recordKey{secret: secrets[secretSize:]}
	if dialled {
		return &recordConn{tcp: secure.under.tcp, out: diallers, in: acceptors}, nil
	}
	return &recordConn{tcp: secure.under.tcp, out: acceptors, in: diallers}, nil
}

// suitsRecords reports whether TLS chose AES-GCM. It does not if either end lacks the instructions, without which AES is slow and leaks time.
func suitsRecords(secure *tlsConn) bool {
	return secure.tls.ConnectionState().CipherSuite != tls.TLS_CHACHA20_POLY1305_SHA256
}

func (c *recordConn) Write(p []byte) (int, error) { return c.write(nil, p) }

func (c *recordConn) writeLent(l *lease, p []byte, _ stripe.Backing) (int, error) {
	return c.write(l, p)
}

// write seals p into the bytes that tcp holds, and sends those whenever they fill its buffer. l is nil unless p is lent.
func (c *recordConn) write(l *lease, p []byte) (written int, err error) {
	for written < len(p) {
		text := p[written:min(len(p), written+maxRecord)]
		err = c.tcp.makeRoom(l, len(text)+recordOverhead)
		if err != nil {
			return written, err
		}

		if !l.Enter() {
			return written, fdio.ErrRevoked
		}
		c.tcp.held, err = c.out.seal(c.tcp.held, text)
		l.Leave(nil)
		if err != nil {
			return written, err
		}
		written += len(text)
	}
	return written, nil
}

func (c *recordConn) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil && len(p) > 0 {
		n, err = c.readLent(nil, p)
	}
	return n, err
}

// readLent returns no bytes and no error when more of a record has come, so that a slow link shows progress. l is nil unless p is lent.
func (c *recordConn) readLent(l *lease, p []byte) (int, error) {
	defer c.freeIfEmpty()
	if len(c.opened) > 0 {
		return c.readOpened(l, p)
	}

	record, err := firstRecord(c.sealed)
	if err != nil {
		return 0, err
	}
	if record == nil {
		return 0, c.receive()
	}

	// A record that p has no room for is opened where it lies.
	length := len(record) - recordOverhead
	if length > len(p) {
		text := record[recordHeaderSize:][:length]
		err = c.in.open(text, record)
		if err != nil {
			return 0, err
		}
		c.opened, c.sealed = text, c.sealed[len(record):]
		return c.readOpened(l, p)
	}

	if !l.Enter() {
		return 0, fdio.ErrRevoked
	}
	defer l.Leave(nil)
	err = c.in.open(p, record)
	if err != nil {
		return 0, err
	}
	c.sealed = c.sealed[len(record):]
	return length, nil
}

func (c *recordConn) readOpened(l *lease, p []byte) (int, error) {
	if !l.Enter() {
		return 0, fdio.ErrRevoked
	}
	defer l.Leave(nil)
	n := copy(p, c.opened)
	c.opened = c.opened[n:]
	return n, nil
}

// receive waits for more bytes of a record.
func (c *recordConn) receive() error {
	if c.buffer == nil {
		buffer, n, err := c.tcp.ReadBuffer()
		if err == nil {
			c.buffer, c.sealed = buffer, buffer[:n]
		}
		return err
	}

	if cap(c.sealed) < maxRecord+recordOverhead {
		c.sealed = c.buffer[:copy(c.buffer[:], c.sealed)]
	}
	n, err := c.tcp.Read(c.sealed[len(c.sealed):cap(c.sealed)])
	c.sealed = c.sealed[:len(c.sealed)+n]
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (c *recordConn) freeIfEmpty() {
	if len(c.opened) == 0 && len(c.sealed) == 0 {
		c.buffer.Free()
		c.buffer, c.opened, c.sealed = nil, nil, nil
	}
}

func (c *recordConn) Flush() error       { return c.tcp.Flush() }
func (c *recordConn) Close() error       { return c.tcp.Close() }
func (c *recordConn) describe() connInfo { return c.tcp.describe() }
