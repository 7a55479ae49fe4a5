"""End-to-end encryption of message bodies and session state.

Start at `provider`, which wraps another provider and uses the other modules:

    config      the settings that turn encryption on
    envelope    the QRE1 format of an encrypted body
    cipher      AES-256-GCM, and the interface for replacing it
    encrypt     encrypts a message or session state; needs no provider
    verify      decrypts, and checks authenticity and age; needs no provider
    receiving   delivers, dead-letters or releases each received message
    redrive     moves dead letters back to their queue, encrypted again
    keys/       encryption keys, their stores and the client's cache
    nonces/     replay detection
"""
