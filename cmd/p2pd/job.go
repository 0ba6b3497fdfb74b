package main

// The cryptography that the PyTorch backend needs, and Python's standard library lacks. Its caller is
// python/src/p2pd/torch/_secrets.py. Secrets pass only through standard input and output, in base64 within JSON.

import (
	"crypto/hkdf"
	"crypto/hpke"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"p2pd/internal/keyfile"
)

// The key exchange is the one that links use, so that a recording of the store is no weaker than one of the network.
var sealKEM, sealKDF, sealAEAD = hpke.MLKEM768X25519(), hpke.HKDFSHA256(), hpke.AES256GCM()

func jobCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "job", Short: "Do chores for a job", Hidden: true, Args: noCommand, RunE: showHelp}
	cmd.AddCommand(exchangeCommand(), deriveCommand(), keepCommand())
	return cmd
}

// exchangeRequest has either a secret and its recipients' public keys, or what was sealed to this process.
type exchangeRequest struct {
	// Context is public, and must be the same for sealing and opening.
	Context    string   `json:"context"`
	Secret     []byte   `json:"secret"`
	Recipients [][]byte `json:"recipients"`
	Sealed     []byte   `json:"sealed"`
}

func exchangeCommand() *cobra.Command {
	return &cobra.Command{
		Use: "exchange", Short: "Print a new public key, and then seal or open one secret", Args: takes(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error { return exchange(cmd.InOrStdin(), cmd.OutOrStdout()) },
	}
}

// exchange keeps its private key to itself, so once it has returned, nobody can open what was sealed to it.
func exchange(in io.Reader, out io.Writer) error {
	private, err := sealKEM.GenerateKey()
	if err != nil {
		return err
	}
	answers := json.NewEncoder(out)
	if err := answers.Encode(private.PublicKey().Bytes()); err != nil {
		return err
	}

	var request exchangeRequest
	if json.NewDecoder(in).Decode(&request) != nil {
		return errors.New("the request is missing or malformed") // the decoder's own error may quote a secret
	}
	info := []byte("p2pd job secrets: " + request.Context)

	if request.Secret != nil {
		sealed, err := sealToEach(request.Recipients, info, request.Secret)
		if err != nil {
			return err
		}
		return answers.Encode(sealed)
	}
	secret, err := hpke.Open(private, sealKDF, sealAEAD, info, request.Sealed)
	if err != nil {
		return errors.New("the group's secrets were not sealed to this rank, or were changed in torch's store")
	}
	return answers.Encode(secret)
}

// sealToEach uses every processor, since the largest group would keep one busy for seconds.
func sealToEach(recipients [][]byte, info, secret []byte) ([][]byte, error) {
	sealed := make([][]byte, len(recipients))
	var sealing errgroup.Group
	sealing.SetLimit(runtime.GOMAXPROCS(0))
	for rank, recipient := range recipients {
		sealing.Go(func() error {
			public, err := sealKEM.NewPublicKey(recipient)
			if err == nil {
				sealed[rank], err = hpke.Seal(public, sealKDF, sealAEAD, info, secret)
			}
			if err != nil {
				return fmt.Errorf("the public key of rank %d is not valid: %w", rank, err)
			}
			return nil
		})
	}
	return sealed, sealing.Wait()
}

func deriveCommand() *cobra.Command {
	var path string
	cmd := &cobra.Command{
		Use: "derive", Short: "Print a secret for each key in a file, from which the key cannot be worked out", Args: takes(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error { return derive(path, cmd.OutOrStdout()) },
	}
	declarePath(cmd.Flags(), &path, "key-file", "`file` of cluster keys")
	return cmd
}

func derive(path string, out io.Writer) error {
	keys, err := keyfile.Load(path)
	if err != nil {
		return err
	}
	secrets := make([][]byte, len(keys))
	for i, key := range keys {
		secrets[i], err = hkdf.Key(sha256.New, key, nil, "p2pd job secret", sha256.Size)
		if err != nil {
			return err
		}
	}
	return json.NewEncoder(out).Encode(secrets)
}
