package stripe

import (
	"bytes"
	"errors"
	"testing"
	"time"
)

func TestALongMessageSurvivesANewLinkAtEverySegment(t *testing.T) {
	var from, to Control
	var now time.Time
	msg := bytes.Repeat([]byte("0123456"), MaxSegment)
	if err := from.Send(now, msg); err != nil {
		t.Fatal(err)
	}
	var delivered [][]byte
	for written := 1; written <= 9; written++ {
		from.Rewind()
		for range written {
			segment, _ := from.Next()
			got, err := to.Receive(now, segment)
			if err != nil {
				t.Fatal(err)
			}
			if got != nil {
				delivered = append(delivered, got)
			}
		}
	}
	if len(delivered) != 1 || !bytes.Equal(delivered[0], msg) {
		t.Fatalf("%d messages were delivered, or a wrong one", len(delivered))
	}
}

func TestControlIsBounded(t *testing.T) {
	var silent, flooded Control
	var now time.Time
	var err error
	for sent := 0; err == nil && sent <= 65; sent++ {
		err = silent.Send(now, testData)
	}
	if !errors.Is(err, ErrBacklog) {
		t.Fatalf("sending to a silent peer gave %v", err)
	}
	err = nil
	for seq := uint64(1); err == nil && seq <= MaxMessage/MaxSegment+1; seq++ {
		_, err = flooded.Receive(now, Segment{Seq: seq, More: true, Data: testData[:MaxSegment]})
	}
	if err == nil {
		t.Fatal("an endless message was accepted")
	}
	for _, ahead := range []Segment{{Seq: 2}, {Ack: 1}} {
		if _, err := new(Control).Receive(now, ahead); err == nil {
			t.Fatalf("%+v was accepted first", ahead)
		}
	}
}
