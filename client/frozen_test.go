package client_test

import (
	"bytes"
	"net"
	"os"
	"testing"

	"p2pd/client"
	"p2pd/internal/fdio"
	"p2pd/internal/proto"
	"p2pd/internal/shm"
	. "p2pd/internal/testbed"
	"p2pd/internal/wire"
)

// freezeOnMap plays a daemon up to the point where it has mapped a receive's memory, and then answers no more.
func freezeOnMap(listener *net.UnixListener, size int64, mapped chan<- []byte) {
	defer close(mapped)
	socket, err := listener.AcceptUnix()
	if err != nil {
		return
	}
	defer socket.Close()
	conn, _ := fdio.New(socket)
	var files []*os.File
	frames := proto.Scanner{Read: func(p []byte) (int, error) { return conn.ReadFiles(p, make([]byte, 64), &files) }}
	answers := map[proto.Kind][]byte{
		proto.KindHello: proto.Welcome{Version: proto.MaxVersion, Regions: 1}.Append(nil),
		proto.KindJoin:  proto.Joined{Op: 1, Roster: proto.Roster{Nodes: []string{"a"}, Sites: []string{""}}}.Append(nil),
		proto.KindRecv:  proto.Matched{Op: 2, Size: size, Meta: wire.Writer(nil).U8(0).Int(1).Text("").Text("").Text("uint8").Sizes([]int64{size}).I64(size)}.Append(nil),
	}
	for kind, _, err := frames.Next(); err == nil; kind, _, err = frames.Next() {
		if _, _ = conn.Write(answers[kind]); kind == proto.KindMap {
			memory, _ := shm.Map(files[len(files)-1], size)
			mapped <- memory
		}
	}
}

func TestMemoryIsTakenAwayFromAFrozenDaemon(t *testing.T) {
	t.Parallel()
	const size = 65536
	path, mapped := SocketPath(t), make(chan []byte, 1)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	Must(t, err)
	defer listener.Close()
	go freezeOnMap(listener, size, mapped)

	d, err := client.Connect(Context(t), client.WithSocket(path))
	Must(t, err)
	defer d.Close()
	g, err := d.Group(Context(t), "job", 0, 1)
	Must(t, err)
	memory, err := client.Alloc(size)
	Must(t, err)
	defer memory.Close()
	copy(memory.Bytes(), Noise(size, 1))
	Fails(t, failure(g.Irecv(briefly(t), 0, 0, client.Tensor{Data: memory.Bytes()})), client.ErrDaemon, "frozen")

	theirs := <-mapped
	if !bytes.Equal(theirs, memory.Bytes()) {
		t.Fatal("the daemon never had the memory")
	}
	if clear(theirs); !bytes.Equal(memory.Bytes(), Noise(size, 1)) {
		t.Fatal("the daemon can still write to it")
	}
}
