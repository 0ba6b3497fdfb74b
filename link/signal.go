package link

import (
	"errors"
	"fmt"
	"io"
	"net/netip"

	"p2pd/internal/wire"
)

// signalKind says what a signal is. Those that a node does not know, it ignores.
type signalKind uint8

const (
	ping signalKind = iota // from an anchor's dialler
	pong

	ask     // can the holder dial the sender?
	keep    // it cannot, or not yet
	release // it can

	call        // the caller asks the callee to dial it
	undelivered // a go-between cannot reach the callee
	cannotDial  // the callee has tried, and did not get through
	declined    // the callee has another reason
)

// signal is a frame on an anchor. All but its kind belongs to a call.
type signal struct {
	kind           signalKind
	token          uint64
	caller, callee string
	// addresses are the caller's: all of them in a call, and in cannotDial the one that came nearest to working.
	addresses []netip.AddrPort
	reason    string
	// rail, if valid, is the only address of the caller's that a call may be answered at.
	rail netip.Addr
}

func (s signal) encode() []byte {
	body := wire.Writer(nil).U8(uint8(s.kind)).U64(s.token).Text(s.caller).Text(s.callee).Addresses(s.addresses).Text(s.reason).Bytes(s.rail.AsSlice())
	return wire.Writer(nil).Bytes(body)
}

func readSignal(from io.Reader) (signal, error) {
	body, err := readBlock(from, "signal")
	if err != nil {
		return signal{}, err
	}
	r := wire.NewReader(body)
	s := signal{kind: signalKind(r.U8()), token: r.U64(), caller: r.Text(), callee: r.Text(), addresses: r.Addresses(), reason: r.Text()}
	s.rail, _ = netip.AddrFromSlice(r.Bytes())
	if r.Err() == nil && s.kind == call && (s.caller == "" || s.caller == s.callee) {
		return signal{}, errors.New("a call does not name two nodes")
	}
	return s, r.Err()
}

// failure returns the answer to a call that has come to nothing.
func (s signal) failure(kind signalKind, cause error) signal {
	answer := signal{kind: kind, token: s.token, caller: s.caller, callee: s.callee}
	reason := cause.Error()
	if dial, ok := errors.AsType[*DialError](cause); ok && kind == declined {
		answer.kind, reason = cannotDial, dial.Cause
		if dial.Address.IsValid() {
			answer.addresses = []netip.AddrPort{dial.Address}
		}
	}
	answer.reason = fmt.Sprintf("%.*s", maxReason, reason)
	return answer
}

// dialError is what a cannotDial says.
func (s signal) dialError() *DialError {
	failure := &DialError{From: s.callee, To: s.caller, Cause: s.reason}
	if len(s.addresses) > 0 {
		failure.Address = s.addresses[0]
	}
	return failure
}
