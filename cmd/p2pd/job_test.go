package main

import (
	"bytes"
	"encoding/json"
	"io"
	"strings"
	"testing"

	. "p2pd/internal/testbed"
)

// exchanger is one run of `p2pd job exchange` that has printed its public key.
type exchanger struct {
	public   []byte
	requests *json.Encoder
	answers  *json.Decoder
}

func startExchange(t *testing.T) *exchanger {
	in, requests := io.Pipe()
	answers, out := io.Pipe()
	t.Cleanup(func() { requests.Close() })
	go func() { out.CloseWithError(exchange(in, out)) }()

	e := &exchanger{requests: json.NewEncoder(requests), answers: json.NewDecoder(answers)}
	Must(t, e.answers.Decode(&e.public))
	return e
}

func (e *exchanger) ask(t *testing.T, request exchangeRequest, answer any) error {
	Must(t, e.requests.Encode(request))
	return e.answers.Decode(answer)
}

func TestASealedSecretOpensOnlyUnchangedForItsRecipientAndInItsContext(t *testing.T) {
	secret := []byte("the job's secret")
	ranks := []*exchanger{startExchange(t), startExchange(t), startExchange(t), startExchange(t), startExchange(t)}
	request := exchangeRequest{Context: "group", Secret: secret}
	for _, rank := range ranks {
		request.Recipients = append(request.Recipients, rank.public)
	}
	var sealed [][]byte
	Must(t, startExchange(t).ask(t, request, &sealed))

	var opened []byte
	Must(t, ranks[0].ask(t, exchangeRequest{Context: "group", Sealed: sealed[0]}, &opened))
	if !bytes.Equal(opened, secret) {
		t.Fatalf("opened %q", opened)
	}

	sealed[3][len(sealed[3])-1] ^= 1
	for rank, wrong := range map[int]exchangeRequest{
		1: {Context: "group", Sealed: sealed[0]},
		2: {Context: "another group", Sealed: sealed[2]},
		3: {Context: "group", Sealed: sealed[3]},
		4: {Context: "group", Sealed: sealed[4][:10]},
	} {
		err := ranks[rank].ask(t, wrong, &opened)
		if err == nil || !strings.Contains(err.Error(), "not sealed to this rank") {
			t.Errorf("rank %d: %v", rank, err)
		}
	}
}

func TestSealingNamesTheRankWhosePublicKeyIsNotValid(t *testing.T) {
	dealer := startExchange(t)
	err := dealer.ask(t, exchangeRequest{Secret: []byte("s"), Recipients: [][]byte{dealer.public, []byte("short")}}, new(any))
	if err == nil || !strings.Contains(err.Error(), "the public key of rank 1 is not valid") {
		t.Fatal(err)
	}
}
