// One TLS connection between two ranks. Our build of Horovod puts this in the place of Gloo's own, which
//  - takes the first connection for its peer, so that a stranger who connects ends the run;
//  - spins on a full socket without reading, so that two ranks which send much to each other hang;
//  - does not report a peer that has closed its connection.

#pragma once

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "gloo/common/error.h"
#include "gloo/common/logging.h"
#include "gloo/transport/tcp/pair.h"
#include "gloo/transport/tcp/tls/context.h"
#include "gloo/transport/tcp/tls/device.h"
#include "gloo/transport/tcp/unbound_buffer.h"

namespace gloo {
namespace transport {
namespace tcp {
namespace tls {

using Session = std::unique_ptr<SSL, decltype(&SSL_free)>;

// A handshake on a socket that does not block. Both ends must show the gang's certificate.
struct Handshake {
  enum State { UNDER_WAY, DONE, FAILED };

  Handshake(SSL_CTX* context, int descriptor, bool isClient) : session(SSL_new(context), SSL_free) {
    GLOO_ENFORCE(session && SSL_set_fd(session.get(), descriptor) == 1, "Cannot start a TLS session");
    awaited = {descriptor, POLLIN, 0};
    // A write that must wait is queued, which moves it, and it goes on where it stopped.
    SSL_set_mode(session.get(), SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    SSL_set_num_tickets(session.get(), 0);
    isClient ? SSL_set_connect_state(session.get()) : SSL_set_accept_state(session.get());
  }

  State advance() {
    ERR_clear_error();
    const int error = SSL_get_error(session.get(), SSL_do_handshake(session.get()));
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) {
      awaited.events = error == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
      return UNDER_WAY;
    }
    return error == SSL_ERROR_NONE ? DONE : FAILED;
  }

  Session session;
  pollfd awaited;
};

// A connection to a pair's port, which may be the peer's or a stranger's.
struct Caller {
  Caller(SSL_CTX* context, int descriptor) : descriptor(descriptor), handshake(context, descriptor, false) {}

  ~Caller() {
    if (descriptor != -1) {
      ::close(descriptor);
    }
  }

  int descriptor;
  Handshake handshake;
};

class Pair : public tcp::Pair {
 public:
  Pair(Context* context, Device* device, int rank, std::chrono::milliseconds timeout)
      : tcp::Pair(context, device, rank, timeout), sslContext_(context->ssl_ctx_.get()) {}

  ~Pair() override {
    // The device's thread must stop reading before the session is freed.
    std::lock_guard<std::mutex> lock(m_);
    if (state_ != CLOSED) {
      changeState(CLOSED);
    }
  }

 protected:
  // Every rank connects its pairs in the order of their ranks, so each may wait here for the other end.
  void waitUntilConnected(std::unique_lock<std::mutex>& lock, bool useTimeout) override {
    if (session_) {
      return;
    }
    connectDeadline_ = std::chrono::steady_clock::now() + timeout_;
    if (state_ == LISTENING) {
      admitPeer();
    } else {
      tcp::Pair::waitUntilConnected(lock, useTimeout);
      greetPeer();
    }
  }

  bool write(Op& op) override {
    NonOwningPtr<UnboundBuffer> buffer;
    const auto opcode = op.getOpcode();
    if (opcode == Op::SEND_UNBOUND_BUFFER) {
      buffer = NonOwningPtr<UnboundBuffer>(op.ubuf);
    }
    if (state_ == CLOSED || (opcode == Op::SEND_UNBOUND_BUFFER && !buffer)) {
      return false;
    }
    while (op.nwritten < op.preamble.nbytes) {
      iovec pieces[2];
      int count;
      prepareWrite(op, buffer, pieces, count);
      size_t written;
      ERR_clear_error();
      if (!SSL_write_ex(session_.get(), pieces[0].iov_base, pieces[0].iov_len, &written)) {
        // Otherwise the socket is full, or the next read reports the fault. The device's thread must not throw.
        if (sync_) {
          signalException(GLOO_ERROR_MSG("Cannot write to ", peer_.str()));
        }
        return false;
      }
      op.nwritten += written;
    }
    writeComplete(op, buffer, opcode);
    return true;
  }

  bool read() override {
    if (state_ == CLOSED || !session_) {
      return false;
    }
    NonOwningPtr<UnboundBuffer> buffer;
    iovec room;
    while (const auto missing = prepareRead(rx_, buffer, room)) {
      if (missing < 0) {
        return false;
      }
      size_t received;
      ERR_clear_error();
      if (!SSL_read_ex(session_.get(), room.iov_base, room.iov_len, &received)) {
        if (sync_ || SSL_get_error(session_.get(), 0) != SSL_ERROR_WANT_READ) {
          signalException(GLOO_ERROR_MSG("Connection closed by peer ", peer_.str(), ": ", lastError()));
        }
        return false;
      }
      rx_.nread += received;
    }
    readComplete(buffer);
    return true;
  }

 private:
  static constexpr size_t kMostCallers = 64;
  static constexpr int kPollMilliseconds = 1000;

  // Shake hands with all who call, until one has shown the certificate.
  void admitPeer() {
    fcntl(fd_, F_SETFL, O_NONBLOCK);
    std::list<Caller> callers;
    for (;;) {
      std::vector<pollfd> awaited = {{fd_, POLLIN, 0}};
      for (const auto& caller : callers) {
        awaited.push_back(caller.handshake.awaited);
      }
      await(awaited.data(), awaited.size());
      const int descriptor = accept4(fd_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (descriptor != -1) {
        callers.emplace_back(sslContext_, descriptor);
      }
      for (auto caller = callers.begin(); caller != callers.end();) {
        const auto state = caller->handshake.advance();
        if (state == Handshake::DONE) {
          return adopt(*caller);
        }
        caller = state == Handshake::FAILED ? callers.erase(caller) : std::next(caller);
      }
      if (callers.size() > kMostCallers) {
        // Refusing the newest instead would let idle connections keep the peer out.
        callers.pop_front();
      }
    }
  }

  void adopt(Caller& peer) {
    ::close(fd_);
    fd_ = peer.descriptor;
    peer.descriptor = -1;
    session_ = std::move(peer.handshake.session);
    handleConnected();
  }

  void greetPeer() {
    Handshake handshake(sslContext_, fd_, true);
    for (Handshake::State state; (state = handshake.advance()) != Handshake::DONE;) {
      if (state == Handshake::FAILED) {
        signalAndThrowException(GLOO_ERROR_MSG("No TLS handshake with ", peer_.str(), ": ", lastError()));
      }
      await(&handshake.awaited, 1);
    }
    session_ = std::move(handshake.session);
  }

  void await(pollfd* awaited, size_t count) {
    if (timeout_ != kNoTimeout && std::chrono::steady_clock::now() > connectDeadline_) {
      signalAndThrowException(GLOO_ERROR_MSG("Connect timeout ", peer_.str()));
    }
    poll(awaited, count, kPollMilliseconds);
  }

  static std::string lastError() {
    const char* reason = ERR_reason_error_string(ERR_get_error());
    return reason ? reason : "the connection has ended";
  }

  SSL_CTX* const sslContext_;
  Session session_{nullptr, SSL_free};
  std::chrono::steady_clock::time_point connectDeadline_;
};

} // namespace tls
} // namespace tcp
} // namespace transport
} // namespace gloo
