// Writes random bytes to a file and reads them back with gRPC alone: plain_grpc SOCKET FOLDER PATH
//
// protoc -Iproto/cpp --cpp_out=. --grpc_out=. --plugin=protoc-gen-grpc=$(which grpc_cpp_plugin) gpuferry/v1/ferry.proto
// c++ -std=c++17 -I. examples/plain_grpc.cc gpuferry/v1/*.cc $(pkg-config --cflags --libs grpc++ protobuf)

#include <fcntl.h>
#include <grpcpp/grpcpp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <random>
#include <system_error>

#include "gpuferry/v1/ferry.grpc.pb.h"

namespace wire = gpuferry::v1;

namespace {

constexpr size_t kLength = 4 << 20;

void Check(bool succeeded, const char* call) {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

void Check(const wire::Error& error) {
    if (error.errno_()) throw std::runtime_error(error.message() + " (errno " + std::to_string(error.errno_()) + ")");
}

// The Attach stream, with one command in flight at a time.
class Session {
public:
    explicit Session(const std::string& socket) {
        // Without this option, gRPC sends the socket's path as the authority, and the daemon resets the stream.
        grpc::ChannelArguments options;
        options.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
        auto channel = grpc::CreateCustomChannel("unix:" + socket, grpc::InsecureChannelCredentials(), options);
        daemon_ = wire::Ferry::NewStub(channel);
        stream_ = daemon_->Attach(&context_);
    }

    wire::Event Next() {
        while (next_ == response_.events_size()) {
            if (!stream_->Read(&response_)) throw std::runtime_error(stream_->Finish().error_message());
            next_ = 0;
        }
        return response_.events(next_++);
    }

    wire::Event Ask(const wire::Command& command) {
        wire::AttachRequest request;
        *request.add_commands() = command;
        stream_->Write(request);
        for (;;) {
            wire::Event event = Next();
            if (!event.has_reply() && !event.has_completion()) continue;
            Check(event.has_reply() ? event.reply().error() : event.completion().error());
            return event;
        }
    }

private:
    std::unique_ptr<wire::Ferry::Stub> daemon_;
    grpc::ClientContext context_;
    std::unique_ptr<grpc::ClientReaderWriter<wire::AttachRequest, wire::AttachResponse>> stream_;
    wire::AttachResponse response_;
    int next_ = 0;
};

// Connects to the side socket. This program never reuses memory after losing the daemon, so it does not take
// the pipe that comes with the answer.
int Join(const std::string& path, const std::string& token) {
    sockaddr_un address{};
    address.sun_family = AF_UNIX;
    (path + ".fd").copy(address.sun_path, sizeof address.sun_path - 1);
    int side = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    Check(connect(side, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0, "connect");
    wire::Descriptors join;
    join.set_token(token);
    std::string packet = join.SerializeAsString();
    Check(send(side, packet.data(), packet.size(), MSG_NOSIGNAL) > 0, "send");

    char answer[512];
    ssize_t length = recv(side, answer, sizeof answer, 0);
    Check(length >= 0, "recv");
    wire::SideEvent event;
    if (!event.ParseFromArray(answer, length) || !event.joined()) throw std::runtime_error(event.refused());
    return side;
}

void PassDescriptor(int side, uint64_t id, int descriptor) {
    wire::Descriptors header;
    header.set_id(id);
    std::string packet = header.SerializeAsString();
    iovec bytes{packet.data(), packet.size()};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof descriptor)]{};
    msghdr message{};
    message.msg_iov = &bytes;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    Check(sendmsg(side, &message, MSG_NOSIGNAL) > 0, "sendmsg");
}

// Makes shared memory, and registers it as the buffer with this id.
char* RegisterMemory(Session& session, int side, uint64_t id, size_t length) {
    int memory = memfd_create("buffer", MFD_ALLOW_SEALING);
    Check(fallocate(memory, 0, 0, length) == 0, "fallocate");
    Check(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK) == 0, "fcntl");
    void* address = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    Check(address != MAP_FAILED, "mmap");
    PassDescriptor(side, id, memory);
    wire::Command command;
    command.set_id(id);
    command.mutable_register_buffer()->mutable_host()->set_descriptors(id);
    command.mutable_register_buffer()->mutable_host()->set_length(length);
    session.Ask(command);
    return static_cast<char*>(address);
}

bool RoundTrip(const std::string& socket, const char* folder, const char* path) {
    Session session(socket);
    int side = Join(socket, session.Next().welcome().token());
    char* source = RegisterMemory(session, side, 1, kLength);
    char* copy = RegisterMemory(session, side, 2, kLength);
    std::generate_n(source, kLength, std::mt19937(std::random_device()()));

    auto transfer = [&](uint64_t id, wire::Direction direction, uint64_t buffer) {
        wire::Command command;
        command.set_id(id);
        wire::Transfer* work = command.mutable_transfer();
        work->set_direction(direction);
        work->mutable_file()->mutable_path()->set_folder(folder);
        work->mutable_file()->mutable_path()->set_path(path);
        wire::Segment* segment = work->add_segments();
        segment->set_buffer(buffer);
        segment->set_length(kLength);
        return session.Ask(command).completion().bytes();
    };
    uint64_t written = transfer(3, wire::DIRECTION_WRITE, 1);
    uint64_t read = transfer(4, wire::DIRECTION_READ, 2);
    std::cout << "wrote " << written << " bytes and read " << read << "\n";
    return std::equal(source, source + kLength, copy);
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc != 4) throw std::runtime_error("usage: plain_grpc SOCKET FOLDER PATH");
    bool is_same = RoundTrip(argv[1], argv[2], argv[3]);
    std::cout << (is_same ? "the bytes are the same\n" : "the bytes differ\n");
    return !is_same;
} catch (const std::exception& error) {
    std::cerr << "plain_grpc: " << error.what() << "\n";
    return 1;
}
