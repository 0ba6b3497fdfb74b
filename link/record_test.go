package link

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"p2pd/internal/vectors"
)

func testRecordKey() recordKey { return recordKey{secret: bytes.Repeat([]byte{9}, secretSize)} }

func sealEach(t testing.TB, key *recordKey, texts ...string) (records [][]byte) {
	for _, text := range texts {
		record, err := key.seal(nil, []byte(text))
		must(t, err)
		records = append(records, record)
	}
	return records
}

func socketPair(t testing.TB) (dialled, accepted *tcpConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: localhost.AsSlice()})
	must(t, err)
	defer listener.Close()
	near, err := net.Dial("tcp", listener.Addr().String())
	must(t, err)
	far, err := listener.Accept()
	must(t, err)
	dialled, err = newTCPConn(near)
	must(t, err)
	accepted, err = newTCPConn(far)
	must(t, err)
	return dialled, accepted
}

// receiveStream returns what a link with that key reads from those bytes, and why it stops.
func receiveStream(t testing.TB, key recordKey, stream []byte) (string, error) {
	near, far := socketPair(t)
	defer far.Close()
	go func() {
		_, _ = near.socket.Write(stream)
		near.Close()
	}()
	text, err := io.ReadAll(&recordConn{tcp: far, in: key})
	return string(text), err
}

func TestAFlippedBitEndsTheStreamBeforeItsRecord(t *testing.T) {
	key := testRecordKey()
	records := sealEach(t, &key, "one", "two", "three")
	for bit := range 8 * len(records[1]) {
		flipped := bytes.Clone(records[1])
		flipped[bit/8] ^= 1 << (bit % 8)
		text, err := receiveStream(t, testRecordKey(), slices.Concat(records[0], flipped, records[2]))
		if text != "one" || err == nil {
			t.Fatalf("with bit %d flipped it read %q, %v", bit, text, err)
		}
	}
}

func TestACutRecordYieldsNothing(t *testing.T) {
	key := testRecordKey()
	records := sealEach(t, &key, "one", "two")
	for cut := 1; cut < len(records[1]); cut++ {
		text, err := receiveStream(t, testRecordKey(), slices.Concat(records[0], records[1][:cut]))
		if text != "one" || !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Fatalf("cut at %d it read %q, %v", cut, text, err)
		}
	}
}

func TestRecordsOutOfTheirOrderAreRefused(t *testing.T) {
	key := testRecordKey()
	r := sealEach(t, &key, "one", "two", "six")
	for name, stream := range map[string][]byte{
		"repeated":  slices.Concat(r[0], r[0], r[1]),
		"reordered": slices.Concat(r[0], r[2], r[1]),
		"dropped":   slices.Concat(r[0], r[2]),
		"empty":     slices.Concat(r[0], make([]byte, recordOverhead)),
		"too long":  slices.Concat(r[0], []byte{1, 0, 4, 0}),
	} {
		text, err := receiveStream(t, testRecordKey(), stream)
		if text != "one" || !errors.Is(err, errForged) {
			t.Errorf("with a record %s it read %q, %v", name, text, err)
		}
	}
}

func TestARecordOpensOnlyAtTheOtherEndOfItsOwnLink(t *testing.T) {
	node := startNode(t, "a", Config{})
	connect := func() (dialler, acceptor *recordConn) {
		near, far := socketPair(t)
		t.Cleanup(func() { must(t, errors.Join(near.Close(), far.Close())) })
		client, server := newTLSConn(near, node.identity.Load().tlsConfig(), tls.Client), newTLSConn(far, node.serverTLS(), tls.Server)
		done := make(chan error)
		go func() { done <- server.handshake() }()
		must(t, errors.Join(client.handshake(), <-done))
		dialler, err := newRecordConn(client, true)
		must(t, err)
		acceptor, err = newRecordConn(server, false)
		must(t, err)
		return dialler, acceptor
	}
	dialler, acceptor := connect()
	_, otherAcceptor := connect()
	record := sealEach(t, &dialler.out, "hello")[0]

	text, err := receiveStream(t, acceptor.in, record)
	if text != "hello" || err != nil {
		t.Errorf("its own acceptor read %q, %v", text, err)
	}
	for name, key := range map[string]recordKey{"reflected": dialler.in, "moved to another link": otherAcceptor.in} {
		text, err := receiveStream(t, key, record)
		if text != "" || !errors.Is(err, errForged) {
			t.Errorf("%s, it read %q, %v", name, text, err)
		}
	}
}

func TestKeysChangeInStepAndAnOldRecordFailsUnderTheNew(t *testing.T) {
	key := testRecordKey()
	records := sealEach(t, &key, slices.Repeat([]string{"x"}, 2*recordsPerKey+1)...)
	vectors.Check(t, "record of x, from a secret of nines", records[0])
	vectors.Check(t, "record of x, the second", records[1])
	vectors.Check(t, "record of x, the first under the second key", records[recordsPerKey])

	text, err := receiveStream(t, testRecordKey(), slices.Concat(records...))
	if len(text) != len(records) || err != nil {
		t.Fatalf("it read %d of %d records: %v", len(text), len(records), err)
	}

	// This one has the nonce that is due, under the key before.
	text, err = receiveStream(t, testRecordKey(), append(slices.Concat(records[:recordsPerKey]...), records[0]...))
	if len(text) != recordsPerKey || !errors.Is(err, errForged) {
		t.Fatalf("it read %d records: %v", len(text), err)
	}
}

func TestAForgedRecordLeavesNoneOfItsTextInLentMemory(t *testing.T) {
	key := testRecordKey()
	record := sealEach(t, &key, "unverified")[0]
	record[len(record)-1] ^= 1
	c, memory := &recordConn{in: testRecordKey(), sealed: record}, make([]byte, 10)
	n, err := c.readLent(&lease{}, memory)
	if n != 0 || !errors.Is(err, errForged) || slices.Max(memory) != 0 {
		t.Fatalf("it read %d bytes, and left %q: %v", n, memory, err)
	}
}

func TestWritesAndReadsOfAnySizesCarryTheSameBytes(t *testing.T) {
	near, far := socketPair(t)
	defer far.Close()
	source := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(source)
	pieces := func(seed uint64, of []byte, f func([]byte) error) error {
		random := rand.New(rand.NewPCG(seed, 0))
		for len(of) > 0 {
			n := min(len(of), 1+random.IntN(1<<random.IntN(21)))
			err := f(of[:n])
			if err != nil {
				return err
			}
			of = of[n:]
		}
		return nil
	}

	out, in := &recordConn{tcp: near, out: testRecordKey()}, &recordConn{tcp: far, in: testRecordKey()}
	written := make(chan error, 1)
	go func() {
		err := pieces(1, source, func(p []byte) error { _, err := out.Write(p); return err })
		written <- errors.Join(err, out.Flush(), out.Close())
	}()
	target := make([]byte, len(source))
	must(t, pieces(2, target, func(p []byte) error { _, err := io.ReadFull(in, p); return err }))
	must(t, <-written)
	if !bytes.Equal(source, target) {
		t.Fatal("the bytes differ")
	}
}

func TestChunksThatAreTamperedWithGoAgainOnANewLink(t *testing.T) {
	a, b := startPair(t, kindsOfBundle["tls"])
	var flips atomic.Int64
	(&proxy{alter: func(piece []byte) {
		if len(piece) > 10_000 && flips.Add(1) <= 3 {
			piece[len(piece)/2] ^= 1
		}
	}}).between(a, b)
	a.begin(b, 30)()
	if flips.Load() < 3 {
		t.Fatal("nothing was tampered with")
	}
}

// Whatever is spliced into a stream, what is read is a beginning of what was sent.
func FuzzRecords(f *testing.F) {
	key := testRecordKey()
	records := sealEach(f, &key, "one", "two", "three")
	stream := slices.Concat(records...)
	f.Add(uint8(len(records[0])), uint8(0), records[0])
	f.Add(uint8(2), uint8(1), []byte{4})
	f.Add(uint8(len(stream)), uint8(0), []byte{0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, at, dropped uint8, inserted []byte) {
		start := min(int(at), len(stream))
		end := min(start+int(dropped), len(stream))
		c := &recordConn{in: testRecordKey(), sealed: slices.Concat(stream[:start], inserted, stream[end:])}

		var text []byte
		for piece := make([]byte, 4); len(c.opened) > 0 || hasRecord(c.sealed); {
			n, err := c.readLent(nil, piece)
			text = append(text, piece[:n]...)
			if err != nil {
				break
			}
		}
		if !slices.Contains([]string{"", "one", "onetwo", "onetwothree"}, string(text)) {
			t.Fatalf("it read %q", text)
		}
	})
}

func hasRecord(p []byte) bool {
	record, _ := firstRecord(p)
	return record != nil
}
