package main

// The probe is the ceiling for a send on an unshaped network: how fast this machine stripes a tensor over TCP,
// with no protocol and no daemon. Its keys are zeros, so it only costs what encryption costs, and protects nothing.

import (
	"bufio"
	"crypto/aes"
	"crypto/cipher"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/big"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	probeLinks = 2
	// pieceSize is what a link moves at a time. It fits in a core's cache.
	pieceSize = 256 << 10
	// listenerWait is how long rank 0 tries to reach rank 1, which may start later.
	listenerWait = 10 * time.Second
)

// A probe is a peer that deals the pieces of a tensor to its links in turn.
type probe []peer

func (p probe) send(data []byte) error { return p.stripe(data, peer.send) }
func (p probe) recv(data []byte) error { return p.stripe(data, peer.recv) }

func (p probe) stripe(data []byte, move func(link peer, piece []byte) error) error {
	failures := make([]error, len(p))
	var links sync.WaitGroup
	for i, link := range p {
		links.Go(func() {
			for at := i * pieceSize; at < len(data) && failures[i] == nil; at += len(p) * pieceSize {
				end := min(at+pieceSize, len(data))
				failures[i] = move(link, data[at:end])
			}
		})
	}
	links.Wait()
	return errors.Join(failures...)
}

// connectProbe opens the links. Rank 0 dials, and rank 1 listens.
func connectProbe(mode, address string, rank int) (probe, error) {
	connect := func() (net.Conn, error) { return dial(address) }
	if rank == 1 {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return nil, err
		}
		defer listener.Close()
		connect = listener.Accept
	}

	var links probe
	for range probeLinks {
		conn, err := connect()
		if err != nil {
			return nil, err
		}
		link, err := newLink(mode, conn, rank)
		if err != nil {
			return nil, err
		}
		links = append(links, link)
	}
	return links, nil
}

func dial(address string) (net.Conn, error) {
	dialer := net.Dialer{Control: useReno}
	deadline := time.Now().Add(listenerWait)
	for {
		conn, err := dialer.Dial("tcp", address)
		if !errors.Is(err, syscall.ECONNREFUSED) || time.Now().After(deadline) {
			return conn, err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// useReno avoids BBR, whose pacing costs speed when the processor is the limit.
func useReno(_, _ string, socket syscall.RawConn) error {
	var refused error
	err := socket.Control(func(fd uintptr) {
		refused = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
	})
	return errors.Join(err, refused)
}

func newLink(mode string, conn net.Conn, rank int) (peer, error) {
	switch mode {
	case "plain":
		return plainLink{conn}, nil
	case "tls":
		return newTLSLink(conn, rank)
	case "records":
		return newRecordLink(conn)
	}
	return nil, fmt.Errorf("there is no mode %q: choose plain, tls or records", mode)
}

type plainLink struct{ conn net.Conn }

func (l plainLink) send(piece []byte) error {
	_, err := l.conn.Write(piece)
	return err
}

func (l plainLink) recv(piece []byte) error {
	_, err := io.ReadFull(l.conn, piece)
	return err
}

// A recordLink seals each piece as one AES-GCM record. The ends take turns, so one count serves both directions.
type recordLink struct {
	wire    plainLink
	aead    cipher.AEAD
	buffer  []byte
	nonce   [12]byte
	records uint64
}

func newRecordLink(conn net.Conn) (peer, error) {
	block, err := aes.NewCipher(make([]byte, 16))
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCM(block)
	if err != nil {
		return nil, err
	}
	return &recordLink{wire: plainLink{conn}, aead: aead, buffer: make([]byte, pieceSize+aead.Overhead())}, nil
}

func (l *recordLink) nextNonce() []byte {
	l.records++
	binary.BigEndian.PutUint64(l.nonce[:], l.records)
	return l.nonce[:]
}

func (l *recordLink) send(piece []byte) error {
	record := l.aead.Seal(l.buffer[:0], l.nextNonce(), piece, nil)
	return l.wire.send(record)
}

func (l *recordLink) recv(piece []byte) error {
	record := l.buffer[:len(piece)+l.aead.Overhead()]
	err := l.wire.recv(record)
	if err != nil {
		return err
	}
	_, err = l.aead.Open(piece[:0], l.nextNonce(), record, nil)
	return err
}

// A tlsLink is crypto/tls over buffers, so that a piece takes one system call and not one for each 16 KiB.
type tlsLink struct {
	plainLink
	wire *bufferedConn
}

func newTLSLink(conn net.Conn, rank int) (peer, error) {
	wire := &bufferedConn{Conn: conn, reader: bufio.NewReaderSize(conn, pieceSize), writer: bufio.NewWriterSize(conn, 2*pieceSize)}
	if rank == 0 {
		config := &tls.Config{InsecureSkipVerify: true, DynamicRecordSizingDisabled: true} //nolint:gosec // the probe protects nothing
		return tlsLink{plainLink{tls.Client(wire, config)}, wire}, nil
	}

	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		SessionTicketsDisabled: true,
	}
	return tlsLink{plainLink{tls.Server(wire, config)}, wire}, nil
}

func (l tlsLink) send(piece []byte) error {
	err := l.plainLink.send(piece)
	if err != nil {
		return err
	}
	return l.wire.writer.Flush()
}

type bufferedConn struct {
	net.Conn
	reader *bufio.Reader
	writer *bufio.Writer
}

func (c *bufferedConn) Write(data []byte) (int, error) {
	return c.writer.Write(data)
}

// Read flushes first, because the handshake waits for answers to what it has written.
func (c *bufferedConn) Read(data []byte) (int, error) {
	err := c.writer.Flush()
	if err != nil {
		return 0, err
	}
	return c.reader.Read(data)
}
